"""Copies the licences of the packages that went into a build:  collect_licences.py BUILD_FOLDER OUTPUT_FOLDER

Ninja knows every header that the compiler read. Each belongs to a package of conda, pip or Debian, or to the CUDA
toolkit, and each package gets a folder.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[1]
# The C library, the kernel and Python are always the host's.
HOST_PACKAGE = re.compile(r"libc6-dev|libcrypt-dev|linux-libc-dev|(sysroot|kernel-headers)_.*")
PYTHON_HEADER = re.compile(r"/include/([^/]+/)?python3\.\d+/")
LICENCE_NAME = re.compile(r"licen[cs]e|eula", re.IGNORECASE)


class Package(NamedTuple):
    name: str
    files: set[Path]
    licences: list[Path]


def cache_entry(build: Path, name: str) -> str | None:
    entry = re.search(rf"^{name}:\w+=(.+)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return entry[1] if entry else None


def headers_of(build: Path) -> set[Path]:
    ninja = cache_entry(build, "CMAKE_MAKE_PROGRAM") or "ninja"
    listing = subprocess.run([ninja, "-C", build, "-t", "deps"], capture_output=True, text=True, check=True).stdout
    names = {line.strip() for line in listing.splitlines() if line.startswith(" ")}
    return {(build / name).resolve() for name in names if not PYTHON_HEADER.search(name)}


def conda_packages(headers: set[Path]) -> Iterator[Package]:
    folders = {folder for header in headers for folder in header.parents}
    for prefix in (folder for folder in folders if (folder / "conda-meta").is_dir()):
        names = {str(header.relative_to(prefix)) for header in headers if header.is_relative_to(prefix)}
        for path in prefix.glob("conda-meta/*.json"):
            record = json.loads(path.read_text())
            folder = Path(record["extracted_package_dir"]) / "info/licenses"
            if "GCC-exception" in record.get("license", ""):  # GCC's packages share one copy.
                licences = sorted(prefix.glob("share/licenses/gcc*/RUNTIME.LIBRARY.EXCEPTION"))
            else:
                licences = [file for file in folder.rglob("*") if file.is_file()]
            yield Package(record["name"], {prefix / name for name in names.intersection(record["files"])}, licences)


def pip_packages() -> Iterator[Package]:
    for distribution in importlib.metadata.distributions():
        files = distribution.files or []
        headers = {Path(file.locate()).resolve() for file in files if "include" in file.parts}
        licences = [Path(file.locate()) for file in files if LICENCE_NAME.match(file.name)]
        yield Package(distribution.name, headers, licences)


def debian_packages(headers: set[Path]) -> Iterator[Package]:
    if not shutil.which("dpkg-query"):
        return
    search = subprocess.run(["dpkg-query", "--search", *headers], capture_output=True, text=True, check=False)
    owned: dict[str, set[Path]] = {}
    for name, file in re.findall(r"^([^:,\s]+)(?::\w+)?(?:, .*)?: (/.*)$", search.stdout, re.MULTILINE):
        owned.setdefault(name, set()).add(Path(file))
    for name, files in owned.items():
        licences = list(Path("/usr/share/doc", name).glob("copyright"))
        cited = {text for file in licences for text in re.findall(r"common-licenses/([\w.-]*\w)", file.read_text())}
        licences += [file for file in Path("/usr/share/common-licenses").glob("*") if file.name in cited]
        yield Package(name, files, licences)


def cuda_toolkit(build: Path, headers: set[Path]) -> Iterator[Package]:
    """One from NVIDIA's own installer is known to no package manager."""
    if programs := cache_entry(build, "CUDAToolkit_BIN_DIR"):
        root = Path(programs).parent.resolve()
        if files := {header for header in headers if header.is_relative_to(root)}:
            licences = [file for file in root.rglob("*.txt") if LICENCE_NAME.match(file.name)]
            yield Package("cuda-toolkit", files, sorted(licences))


def report_missing(problem: str) -> None:
    if os.environ.get("PACELINE_NEEDS_ALL_LICENCES"):
        sys.exit(f"error: {problem}")
    print(f"warning: {problem}", file=sys.stderr)


def copy_licences(package: Package, output: Path) -> None:
    if not package.licences:
        report_missing(f"{package.name} is installed without its licence; install it again, or delete its environment")
    texts: dict[str, dict[bytes, None]] = {}
    for licence in package.licences:
        texts.setdefault(licence.name, {})[licence.read_bytes()] = None
    for name, versions in texts.items():
        (output / package.name).mkdir(parents=True, exist_ok=True)
        (output / package.name / name).write_bytes(b"\n".join(versions))


def main(build: Path, output: Path) -> None:
    headers = headers_of(build)
    # Each search sees only the headers that those before it have left.
    for packages in (conda_packages(headers), pip_packages(), debian_packages(headers), cuda_toolkit(build, headers)):
        for package in packages:
            if headers & package.files and not HOST_PACKAGE.fullmatch(package.name):
                copy_licences(package, output)
            headers -= package.files
    if unknown := sorted(header for header in headers if not header.is_relative_to(SOURCE)):
        report_missing(f"no package owns {unknown[0]}, so its licence is left out")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
