"""Checks every #include against the table of folders in docs/develop/architecture.md.

Usage: check_includes.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The library's sub-folders, lowest first. Each may include those of the rows before its own.
RUNTIME_LAYERS = [
    {"runtime/wire"},
    {"runtime/partition", "runtime/control"},
    {"runtime/checkpoint", "runtime/collective", "runtime/communicator", "runtime/subscriber"},
    {"runtime/server", "runtime/client"},
]
BELOW_WIRE = {"kernels", "transport", "runtime/include", "runtime/consistency", "runtime/telemetry"}
LIBRARY = BELOW_WIRE.union({"report"}, *RUNTIME_LAYERS)

# What a folder may include besides itself and base.
MAY_USE: dict[str, set[str]] = {
    "base": set(),
    "kernels": set(),
    "transport": set(),
    "runtime": set(),  # For a file outside the sub-folders below.
    "runtime/consistency": set(),
    "runtime/telemetry": set(),
    "runtime/include": {"transport", "runtime/consistency"},
    **{part: BELOW_WIRE.union(*RUNTIME_LAYERS[:at]) for at, layer in enumerate(RUNTIME_LAYERS) for part in layer},
    "report": {"runtime/telemetry"},
    "models": {"kernels"},
    "data": set(),
    "data/readers": {"data"},
    "data/arrow": {"data", "data/readers", "transport"},
    "train": {"models", "data", "data/readers"},
    "app": {"models", "data", "data/readers", "train", *LIBRARY},
    "bench": LIBRARY,
    "python": {"data", *LIBRARY},
    "examples": set(),
}
MAY_USE["runtime/control"].add("report")  # The coordinator writes it when the job ends.
MAY_USE_PUBLIC_API = {"train", "examples"}
WITHOUT_ASIO = {
    "base",
    "kernels",
    "runtime/consistency",
    "runtime/telemetry",
    "report",
    "models",
    "data",
    "data/readers",
    "data/arrow",
}
SUFFIXES = {".cpp", ".hpp", ".cu"}
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])(.+)[>"]')


def folder_of(path: str) -> str:
    return max((folder for folder in MAY_USE if path.startswith(folder + "/")), key=len, default="")


def is_public(path: str) -> bool:
    return "/include/paceline/" in path


def objection(source: str, target: str) -> str | None:
    """Why `source` may not include `target`. Both are paths from the root."""
    ours, theirs = folder_of(source), folder_of(target)
    if (is_public(source) or ours == "examples") and not is_public(target):
        return "only public headers may be included here"
    if theirs in {ours, "base", *MAY_USE[ours]}:
        return None
    if ours in MAY_USE_PUBLIC_API and theirs in LIBRARY and is_public(target):
        return None
    return f"{ours}/ may not include {target}"


def violations(root: Path) -> Iterator[str]:
    sources = sorted(
        {
            path.relative_to(root).as_posix()
            for top in MAY_USE
            for path in (root / top).rglob("*.[ch]*")
            if path.suffix in SUFFIXES
        }
    )
    public = {source.split("/include/")[1]: source for source in sources if is_public(source)}
    for source in sources:
        for number, line in enumerate((root / source).read_text().splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            quote, name = match.groups()
            problem = None
            if quote == '"' or name in public or folder_of(name):
                problem = objection(source, public.get(name, name))
            elif name.startswith("boost/asio") and folder_of(source) in WITHOUT_ASIO:
                problem = f"{folder_of(source)}/ must stay free of Asio"
            if problem:
                yield f"{source}:{number}: {problem}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or 0)
