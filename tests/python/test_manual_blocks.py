"""Runs the manual's code blocks as a reader would. docs/develop/manual.md gives the convention."""

import ast
import contextlib
import functools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

import paceline

SOURCE = Path(__file__).parents[2]
BIN = Path(os.environ.get("PACELINE_BUILD", SOURCE / "build/release")) / "bin"
PAGES = sorted(str(page.relative_to(SOURCE)) for name in ("README.md", "docs/**/*.md") for page in SOURCE.glob(name))
FIRST_PAGE = "docs/index.md"
# With only these, a mistyped `bash` cannot hide a block from the test.
LANGUAGES = {"cmake", "cpp", "csv", "diff", "python", "sh", "text", "toml"}
FENCE = re.compile(r"^(?: *<!-- not run: (.+) -->\n)?( *)(`{3,})(\w*)(.*)\n((?s:.*?))^\2\3$", re.MULTILINE)
PAGE_LIMIT_S = 240


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    file: str | None
    why_not_run: str | None

    @property
    def runs(self):
        return self.language == "sh" and not self.file and not self.why_not_run


def blocks_of(page):
    for why_not_run, indent, _, language, options, code in FENCE.findall((SOURCE / page).read_text()):
        title = re.search(r'title="(.+?)"', options)
        yield Block(language, re.sub(f"(?m)^{indent}", "", code), title and title[1], why_not_run)


def follow(page, folder):
    """In one shell, so that variables last from block to block. Returns all that it printed."""
    script = ["set -exo pipefail"]
    for block in blocks_of(page):
        if block.file:
            script.append(f"printf %s {shlex.quote(block.code)} >{shlex.quote(block.file)}")
        elif block.runs:
            script.append(block.code)
    for name in ("conf", "examples", "runtime"):
        (folder / name).symlink_to(SOURCE / name)
    path = os.pathsep.join([str(Path(sys.executable).parent), str(BIN), os.environ["PATH"]])
    variables = {"PATH": path, "HOME": str(folder), "PET_LOCAL_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    log = folder / "page.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", "\n".join(script)],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with contextlib.suppress(subprocess.TimeoutExpired):
        shell.wait(PAGE_LIMIT_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGTERM)  # Not SIGKILL, since torchrun must pass it on to its ranks.
    assert shell.wait() == 0, log.read_text()
    return log.read_text()


def api_names():
    """`make docs` fails unless these exist. Importing the trainers' libraries to see that would take ten seconds."""
    return set(re.findall(r"(?m)^::: (.+)", (SOURCE / "docs/reference/python-api.md").read_text()))


def test_the_api_page_has_every_public_name():
    for module in (paceline, paceline.torch):
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= api_names()


def test_the_first_page_runs_ahead_to_the_loss_of_ddp(tmp_path):
    output = follow(FIRST_PAGE, tmp_path)
    ddp_loss, ssp_loss = (
        float(re.search(rf"(?m)^{mode}: .+ s, test loss (.+)$", output)[1]) for mode in ("ddp", "ssp")
    )
    events = map(json.loads, (tmp_path / "runs/ssp/events/worker-0.jsonl").read_text().splitlines())
    assert 1 <= max(event["staleness"] or 0 for event in events if event.get("event") == "step") <= 3
    assert ssp_loss < 1.5 * ddp_loss < 0.3  # Predicting the mean gives 0.68.
    assert "Traceback" not in output
    assert (tmp_path / "runs/ssp/report.html").exists()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != FIRST_PAGE and any(block.runs for block in blocks_of(page))]
)
def test_a_reader_can_follow(page, tmp_path):
    assert "Traceback" not in follow(page, tmp_path)


@functools.cache
def help_of(command):
    result = subprocess.run([BIN / "paceline", command, "--help"], capture_output=True, text=True, check=True)
    assert f"Usage: paceline {command} " in result.stdout
    return result.stdout


def check_shell(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    code = re.sub(r"(?m)(^|\s)#.*", "", code.replace("\\\n", " "))
    for command, arguments in re.findall(r"(?m)(?:^|\s)paceline ([a-z]+)([^&|;\n]*)", code):
        assert set(re.findall(r"--[\w-]+", arguments)) <= set(re.findall(r"--[\w-]+", help_of(command)))
    for target in re.findall(r"\bmake ([a-z-]+)", code):
        assert re.search(rf"(?m)^([\w-]+ )*{target}[ :]", (SOURCE / "Makefile").read_text()), target
    for path in re.findall(r"(?<![\w/])(?:conf|examples)/[\w./-]+", code):
        assert (SOURCE / path).exists(), path


def check_python(code):
    """A fragment cannot run, but what it names of Paceline must exist."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"paceline[\w.]+", name := ast.unparse(node)):
            assert any(f"{each}.".startswith(f"{name}.") or name.startswith(f"{each}.") for each in api_names()), name


@pytest.mark.parametrize("page", PAGES)
def test_every_block_parses_and_names_what_exists(page):
    blocks = list(blocks_of(page))
    checks = {"python": check_python, "sh": check_shell, "toml": tomllib.loads}
    for block in blocks:
        assert block.language in LANGUAGES, block.code
        assert not (block.runs and "&&" in block.code), "the shell would not stop at a failure before &&"
        if block.language in checks:
            checks[block.language](block.code)
        if block.file and block.file.endswith(".py") and not block.why_not_run:
            users = [other for other in blocks if other.runs or (other.file and other is not block)]
            assert any(Path(block.file).stem in user.code for user in users), f"no command runs {block.file}"
