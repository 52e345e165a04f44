"""A job's checkpoint as a file; docs/formats.md describes it."""

import collections
import contextlib
import fcntl
import glob
import io
import os
import pickle
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from paceline._errors import Error, InputError

_FORMAT = "paceline-torch"
_VERSION = 4  # Each has only added keys.


def load_safely(file: IO[bytes] | Path) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals([collections.Counter, collections.defaultdict, dict, list]):
            state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = next((line.strip() for line in str(error).splitlines() if "nsupported" in line), "")
        raise InputError(
            f"the state of optimizers, schedulers and `state` must be tensors and plain values. {cause}"
        ) from None
    return state


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Another job may save there too. A draft is locked while it is written, so those of killed jobs are known."""
    prefix = f".{path.name[:48]}."
    for other in path.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 16}.part"):
        with contextlib.suppress(OSError), other.open("r+b") as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
            other.unlink()
    while True:
        draft = path.with_name(f"{prefix}{secrets.token_hex(8)}.part")
        try:
            with draft.open("xb") as file:
                with contextlib.suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # Or another writer took it for abandoned, before it was locked.
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """The file appears whole or not at all."""
    plain = io.BytesIO()
    groups = [each["optimizer"]["param_groups"] for each in (state, *state["unnamed"].values()) if "optimizer" in each]
    others = [each for each in state["unnamed"].values() if "optimizer" not in each]
    torch.save({"state": state["state"], "groups": groups, "others": others}, plain)
    load_safely(io.BytesIO(plain.getvalue()))  # Now, and not on the day that it is needed.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _draft_of(path) as (draft, file):
            torch.save({"format": _FORMAT, "version": _VERSION, **state}, file)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except (OSError, RuntimeError) as error:
        raise Error(f"cannot write {path}: {error.__context__ or error}") from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load reads no checksum.
            if entry := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {entry} is wrong")
        state = load_safely(path)
    except (IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except Exception as error:  # Damage can raise anything in these two readers.
        raise InputError(f"it is damaged, or no checkpoint: {error}") from None
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise InputError("job.save() did not write it; load a plain state_dict with load_state_dict()")
    if state["version"] not in range(1, _VERSION + 1):
        raise InputError(f"it is of version {state['version']}, which needs a later release of Paceline")
    return state
