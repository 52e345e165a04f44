"""Runs clang-tidy on C++ files:  scripts/tidy.py BUILD_FOLDER [--each] [--include FOLDER]... FILE...

Most of a file's time goes on library headers, so the files of a target are joined and checked as one. They are pasted
and not included, since some checks look at the main file alone. Joining can cause findings of its own, so a file
with a finding is checked again by itself, and that verdict counts.
"""

import argparse
import bisect
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BATCH_FILES = 30  # More would save little, and leave a core idle at the end.
PLACE = r"(?m)^(?P<file>\S.*?):(?P<line>\d+):\d+: "
FINDING = re.compile(PLACE + r"(?:error|warning): .*\[(?P<check>[\w.-]+)[^\[\n]*\]$")
SHADOWED = re.compile(PLACE + "note: previous declaration is here")


@dataclass
class Batch:
    files: list[Path]
    flags: list[str]


def batches_of(files: list[Path], build: Path, folders: list[str], most: int) -> list[Batch]:
    groups: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (file := Path(entry["file"]).resolve()) in files:
            words = shlex.split(entry["command"])
            output = words.index("-o")
            groups[words[output + 1].partition(".dir/")[0], *words[1:output]].append(file)
    # The build has no command for the Python module or the peers, so they borrow the runtime's.
    borrowed = next(key[1:] for key in groups if key[0].endswith("/paceline_runtime"))
    built = {file for group in groups.values() for file in group}
    for file in files:
        if file not in built:
            groups[str(file.parent), *borrowed, *(f"-isystem{folder}" for folder in folders)].append(file)

    batches = []
    for (_, *flags), group in groups.items():
        alone = [file for file in group if "hwy/foreach_target.h" in file.read_text()]  # It includes the file again.
        rest = [file for file in group if file not in alone]
        batches += [Batch([file], flags) for file in alone]
        batches += [Batch(rest[start : start + most], flags) for start in range(0, len(rest), most)]
    return sorted(batches, key=lambda batch: -len(batch.files))


def tidy(file: Path, flags: list[str]) -> str:
    """Returns nothing if the file passes."""
    command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(file), "--", *flags]
    command += ["-Wno-error", "-Wno-unknown-warning-option"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode < 0:
        raise SystemExit(f"{result.stderr}clang-tidy died on {file}")
    return "" if result.returncode == 0 else f"{result.stdout}{result.stderr}{file} fails clang-tidy\n"


def join(files: list[Path]) -> tuple[str, list[int]]:
    """Returns the text, and the number of each file's first line. Includes that an earlier file has are left out."""
    lines: list[str] = []
    starts, included = [], set[str]()
    for file in files:
        starts.append(len(lines) + 1)
        earlier, depth = set(included), 0
        for line in file.read_text().splitlines():
            depth += line.startswith("#if") - line.startswith("#endif")
            header = line.split()[1] if line.startswith("#include ") and depth == 0 else None
            lines.append("" if header in earlier else line)
            if header:
                earlier.discard(header)  # A second one in this file is a finding.
                included.add(header)
    return "\n".join(lines) + "\n", starts


def check(files: list[Path], flags: list[str]) -> str:
    if len(files) == 1:
        return tidy(files[0], flags)
    text, starts = join(files)
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder) / "joined.cpp"
        joined.write_text(text)
        output = tidy(joined, flags)
    if not output:
        return ""

    def source_of(place: re.Match[str]) -> Path:
        is_joined = place["file"] == str(joined)
        return files[bisect.bisect(starts, int(place["line"])) - 1] if is_joined else Path(place["file"])

    def shadows_another_file(finding: re.Match[str]) -> bool:
        earlier = SHADOWED.search(output, finding.end()) if finding["check"] == "clang-diagnostic-shadow" else None
        return earlier is not None and source_of(earlier) in files and source_of(earlier) != source_of(finding)

    findings = list(FINDING.finditer(output))
    suspects = {source_of(finding) for finding in findings if not shadows_another_file(finding)}
    compiles = findings and all(finding["check"] != "clang-diagnostic-error" for finding in findings)
    if compiles and suspects <= set(files):
        return "".join(tidy(file, flags) for file in sorted(suspects))
    # A header has a finding, or the files do not compile as one. Once a half fails, the verdict is known.
    half = len(files) // 2
    return check(files[:half], flags) or check(files[half:], flags)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--each", action="store_true", help="join none, which also shows that each compiles alone")
    parser.add_argument("--include", action="append", default=[], help="headers for files that the build lacks")
    arguments = parser.parse_args()
    files = [file.resolve() for file in arguments.files]
    batches = batches_of(files, arguments.build, arguments.include, 1 if arguments.each else BATCH_FILES)
    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for output in pool.map(lambda batch: check(batch.files, batch.flags), batches):
            print(output, end="", flush=True)
            failed |= bool(output)
    return failed


if __name__ == "__main__":
    sys.exit(main())
