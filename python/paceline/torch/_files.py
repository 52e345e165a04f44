"""A job's checkpoint as a file; docs/reference/formats.md describes it."""

import collections
import contextlib
import io
import pickle
import shutil
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from paceline import _core
from paceline._errors import Error, InputError, PeerLostError

_FORMAT = "paceline-torch"
_VERSION = 5
_ROWS = "/paceline-rows"  # Ends the name of the archive's entry for embeddings, which torch.load passes over.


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


def _extend_chain(folder: Path, checkpoint: _core.Draft, rows: _core.Pin) -> None:
    """A last save that cannot be read is replaced by a full one."""
    last, span = _core.find_checkpoint(folder) or folder, None
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        span = find_rows(last)
    rows.extend_chain(checkpoint, last, *(span or (0, 0)))


def _add_rows(checkpoint: _core.Draft, rows: _core.Pin) -> None:
    with contextlib.ExitStack() as stack:
        streamed = _core.Draft(checkpoint.file.with_name("rows"), False)
        stack.callback(streamed.discard)
        rows.write(streamed.file, checkpoint)
        archive = stack.enter_context(zipfile.ZipFile(checkpoint.file, "a"))
        entry = archive.open(archive.namelist()[0].partition("/")[0] + _ROWS, "w", force_zip64=True)
        shutil.copyfileobj(stack.enter_context(streamed.file.open("rb")), stack.enter_context(entry))


def find_rows(path: Path) -> tuple[int, int] | None:
    """The offset and size of that entry's bytes."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for entry in (each for each in archive.infolist() if each.filename.endswith(_ROWS)):
            file.seek(entry.header_offset + 26)  # The lengths of its name and extra field, which its bytes follow.
            return sum(struct.unpack("<HH", file.read(4))) + file.tell(), entry.file_size
    return None


def write_checkpoint(
    path: Path,
    state: dict[str, Any],
    sharded: bool = False,
    rows: _core.Pin | None = None,
    on_draft: Callable[[], None] = lambda: None,
    incremental: bool = False,
) -> None:
    """It appears whole or not at all."""
    plain = io.BytesIO()
    groups = [each["optimizer"]["param_groups"] for each in (state, *state["unnamed"].values()) if "optimizer" in each]
    others = [each for each in state["unnamed"].values() if "optimizer" not in each]
    torch.save({"state": state["state"], "groups": groups, "others": others}, plain)
    load_safely(io.BytesIO(plain.getvalue()))  # Now, and not on the day that it is needed.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = _core.Draft(path, sharded)
        try:
            on_draft()
            with draft.file.open("r+b") as file:
                torch.save({"format": _FORMAT, "version": _VERSION, **state}, file)
            if rows and incremental:
                _extend_chain(path, draft, rows)
            if rows:
                _add_rows(draft, rows)
            draft.commit()
        finally:
            draft.discard()
    except PeerLostError:
        raise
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
