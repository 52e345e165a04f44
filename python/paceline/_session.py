"""A process's part in one job, from finding the others to its end."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

from paceline import _core
from paceline._errors import Error, InputError, log
from paceline._launchers import Place, find_place
from paceline._options import LATE, Options, Role

_MOST_SHARDS = 1024
_open: list["Session"] = []
_guarded_process = 0


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class Session:
    def __init__(self, options: Options) -> None:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise InputError(f"there is no option '{unknown[0]}'; see docs/pytorch.md for those that there are")
        given: dict[str, Any] = {
            "coordinator": os.environ.get("PACELINE_COORDINATOR", ""),
            "transport": os.environ.get("PACELINE_TRANSPORT") or "auto",
            "out": os.environ.get("PACELINE_OUT", ""),
            "trace": os.environ.get("PACELINE_TRACE", "") not in ("", "0"),
            **options,
        }
        if isinstance(given["out"], (str, os.PathLike)) and given["out"]:
            given["out"] = str(Path(given["out"]).absolute())  # The script may change its folder.
        elif given["trace"] is True and not given["out"]:
            raise InputError("a trace needs a folder; give `out`, or set PACELINE_OUT")
        interface = given.pop("interface", "")
        role = Role(**given)
        _core.check_role(role)
        if interface and not role.address:
            role = replace(role, address=_core.address_on(interface))

        self.before_leaving: Callable[[bool], None] = lambda at_exit: None
        self._host = _core.Host()
        self._has_left = False
        self._records = bool(role.out)
        with self.halting_on_error():
            place = find_place(role.join_seconds)
            if role.coordinator:
                role = self._visit(role, options.get("rank", place.rank if place else None))
            elif "rank" in options:
                raise InputError("a rank can be given only with a coordinator; otherwise the launcher gives it")
            else:
                role = self._colocate(role, place, options.get("shards"), interface != "")
            self.worker = self._host.join(role)
        self.coordinator = role.coordinator
        self.is_late = role.rank == LATE
        _guard_exit()
        _open.append(self)

    def _visit(self, role: Role, rank: int | None) -> Role:
        job, has_started, _ = self._host.status(role)
        if not has_started and rank is None:
            raise InputError(f"the job at {role.coordinator} waits for its first workers; give this one a rank")
        return replace(role, job=job, rank=LATE if has_started or rank is None else rank)

    def _colocate(self, role: Role, place: Place | None, shards: int | None, on_interface: bool) -> Role:
        if place is None:
            log.warning("paceline found no process group and no launcher, so this script trains as one worker")
        if place is None or place.size == 1:
            place = Place(0, 1, lambda word: [word])
        role = replace(role, rank=place.rank, workers=place.size, job=role.job or place.key)
        role = replace(role, shards=min(place.size, _MOST_SHARDS if shards is None else shards))
        # Without an interface, an address is rank 0's, and each role listens on its route to that.
        named, role = role.address, role if on_interface else replace(role, address="")
        has_port = bool(named) and _core.split_address(named)[1] != 0

        on_one_host = len(set(place.gather(_core.network_identity()))) == 1 if place.gather else place.on_one_host
        notice = ""
        if place.rank == 0:
            wanted = _core.listening_address(named, on_one_host)
            listening = self._host.start_coordinator(replace(role, coordinator=wanted), True)
            notice = _core.notice_text(listening)
            if not place.gather and not has_port:
                self._host.post_notice(role.job, listening)
        if place.gather:
            notice = place.gather(notice)[0]
        role = replace(role, coordinator=named if has_port and not notice else "")
        role = replace(role, coordinator=self._host.find_route(role, notice))
        if place.rank == 0:
            log.info("further workers can join with PACELINE_COORDINATOR=%s", role.coordinator)
        if place.rank < role.shards:
            self._host.start_shard(role)
        return role

    def record(self, name: str, value: SupportsFloat | str, samples: int) -> None:
        """With no report to come it does nothing, and so does not wait for a value on a GPU."""
        if not self._records or self._has_left:
            return
        if isinstance(value, str):
            self.worker.record_text(_encodable(name), _encodable(value))
        elif samples < 0:
            raise InputError(f"samples is {samples}, but must be at least 0")
        else:
            self.worker.record_value(_encodable(name), float(getattr(value, "detach", lambda: value)()), samples)

    def mark(self, text: str) -> None:
        if self._records and not self._has_left:
            self.worker.mark(_encodable(text))

    @contextlib.contextmanager
    def halting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.halt(error)
            raise

    def halt(self, error: BaseException) -> None:
        """Drops out as a dying process would. The others go on, unless the coordinator is here."""
        self._forget()
        self._host.halt(f"rank 0 ended with {type(error).__name__}: {error}".removesuffix(": "))

    def _forget(self) -> None:
        self._has_left = True
        if self in _open:
            _open.remove(self)

    def leave(self, at_exit: bool = False) -> None:
        if not self._has_left:
            self._has_left = True
            with self.halting_on_error():
                self.before_leaving(at_exit)
                self.worker.leave()

    def close(self, once_python_has_ended: bool = False) -> None:
        """The others may need this process's shard, so it waits for them."""
        self.leave()
        if self in _open:
            with self.halting_on_error():
                if not (once_python_has_ended and self._host.wait_for_servers_at_exit()):
                    self._host.wait_for_servers()
            self._forget()


def _close_all(exits_properly: bool) -> None:
    if os.getpid() != _guarded_process:
        return
    # At a prompt, the last exception may be long past.
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        for session in list(_open):
            session.halt(error)
    for end, how in ((Session.leave, True), (Session.close, exits_properly)):
        for session in list(_open):
            try:
                end(session, how)
            except Error as failure:
                log.warning("%s", failure)


def _guard_exit() -> None:
    global _guarded_process
    if _guarded_process != os.getpid():
        _guarded_process = os.getpid()
        _open.clear()  # They are a parent's.
        if multiprocessing.parent_process() is None or multiprocessing.get_start_method(allow_none=True) == "spawn":
            atexit.register(_close_all, True)
        else:  # A forked child ends with no exit handlers.
            multiprocessing.util.Finalize(None, _close_all, (False,), exitpriority=0)
