"""Starts `paceline train` for the studies, and reads what it leaves."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

JOB = Path(__file__).resolve().parents[1] / "conf/fashion-mlp.toml"


def words_for(build: Path, out: Path, *settings: str, job: Path = JOB) -> list[object]:
    """Clears `out` of a run that did not finish."""
    shutil.rmtree(out, ignore_errors=True)
    return [build / "bin/paceline", "train", job, *(f"--set={setting}" for setting in settings), "--out", out]


def train_here(words: list[object]) -> None:
    subprocess.run(list(map(str, words)), stdout=subprocess.DEVNULL, check=True)


def summary_of(out: Path) -> dict[str, Any]:
    """Empty unless the run has finished."""
    return json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else {}


def lines_of(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
