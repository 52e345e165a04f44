"""How a process's part in a job ends: when it is closed, when nothing refers to it any more, or at exit."""

import _thread
import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from paceline import _core
from paceline._errors import Error, InputError, log

_EXIT_CHECK_SECONDS = 0.1
# Ranks usually drop a job together, and a script that then counts its files or threads should find it gone.
_DROP_SECONDS = 1
_open: list["Lifetime"] = []
# A lock for each second thread that is in C++. Python kills one that returns during shutdown, and the process aborts.
_background_calls: dict[threading.Lock, "Lifetime"] = {}
_guarded_process = 0


class Owner(Protocol):
    before_leaving: Callable[[bool], None]


class Lifetime:
    """Keeps a host's roles running for as long as the job needs them, which may be longer than its owner lives."""

    def __init__(self, owner: Owner) -> None:
        self.host = _core.Host()
        self.has_left = False
        self.is_closing = False  # In the background.
        # Comes in the place of `before_leaving` once the owner is gone, and so must not refer to the owner.
        self.when_dropped: Callable[[], None] | None = None
        self._owner = weakref.ref(owner)
        self._worker: _core.Worker | None = None
        self._process = os.getpid()
        self._allows_background = True

    def begin(self, worker: _core.Worker) -> None:
        self._worker = worker
        _guard_exit()
        _open.append(self)
        weakref.finalize(self._owner(), self.close_in_background, _DROP_SECONDS).atexit = False

    @property
    def is_open(self) -> bool:
        return self._process == os.getpid() and self in _open

    @contextlib.contextmanager
    def background_call(self) -> Iterator[bool]:
        """Yields whether a second thread may still call C++. Closing and exit wait for the block."""
        lock = threading.Lock()
        with lock:
            _background_calls[lock] = self
            try:
                yield self._allows_background and self.is_open
            finally:
                _background_calls.pop(lock, None)

    def end_background_calls(self) -> None:
        self._allows_background = False
        for lock, lifetime in _background_calls.copy().items():
            if lifetime is self:
                with lock:
                    pass

    @contextlib.contextmanager
    def halting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.halt(error)
            raise

    def halt(self, error: BaseException) -> None:
        """Drops out as a dying process would. The others go on, once the job has started."""
        self._forget()
        cause = f"rank 0 ended with {type(error).__name__}: {error}".removesuffix(": ")
        self.host.halt(cause, isinstance(error, InputError))

    def _forget(self) -> None:
        self.has_left, self.when_dropped = True, None
        with contextlib.suppress(ValueError):
            _open.remove(self)

    def leave(self, at_exit: bool = False) -> None:
        if self._worker is not None and self.is_open and not self.has_left:
            self.has_left = True
            with self.halting_on_error():
                if (owner := self._owner()) is not None:
                    owner.before_leaving(at_exit)
                elif self.when_dropped is not None:
                    self.when_dropped()
                self._worker.leave()

    def close(self, once_python_has_ended: bool = False) -> None:
        if self.is_open:
            self.end_background_calls()
        self.leave()
        if self.is_open:
            with self.halting_on_error():
                if not (once_python_has_ended and self.host.wait_for_servers_at_exit()):
                    self.host.wait_for_servers()
            self._forget()

    def close_in_background(self, wait_seconds: float = 0) -> None:
        """The garbage collector calls this, at any point of any thread. Thread.start() could deadlock there."""
        if self.is_open and self._allows_background and not self.is_closing:
            self.is_closing = True
            with contextlib.suppress(RuntimeError):  # With no thread to be had, it is closed at exit.
                (running := threading.Lock()).acquire()
                _thread.start_new_thread(self._close_and_release, (running,))
                running.acquire(timeout=wait_seconds)

    def _close_and_release(self, running: threading.Lock) -> None:
        try:
            self._leave_and_wait()
        finally:
            running.release()

    def _leave_and_wait(self) -> None:
        with self.background_call() as may_call:
            if not may_call:
                return
            try:
                self.leave()
                while not self.host.servers_end_within(_EXIT_CHECK_SECONDS):
                    if not self._allows_background:
                        return
                self.host.wait_for_servers()
            except Error as failure:
                log.warning("%s", failure)
            self._forget()


def _close_all(exits_properly: bool) -> None:
    if os.getpid() != _guarded_process:
        return
    # At a prompt, the last exception may be long past.
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    if error is not None and is_failure(error):
        for lifetime in list(_open):
            lifetime.halt(error)
    for end, how in ((Lifetime.leave, True), (Lifetime.close, exits_properly)):
        for lifetime in list(_open):
            try:
                end(lifetime, how)
            except Error as failure:
                log.warning("%s", failure)
    for lifetime in _background_calls.copy().values():
        lifetime.end_background_calls()


def close_all() -> None:
    """For a process that goes on to other work. It leaves every job, and waits for those that need its shard."""
    for end in (Lifetime.leave, Lifetime.close):
        for lifetime in list(_open):
            end(lifetime)


def is_failure(error: BaseException) -> bool:
    return not (isinstance(error, SystemExit) and not error.code)


def _guard_exit() -> None:
    global _guarded_process
    if _guarded_process != os.getpid():
        _guarded_process = os.getpid()
        _open.clear()  # They are a parent's.
        _background_calls.clear()
        if multiprocessing.parent_process() is None or multiprocessing.get_start_method(allow_none=True) == "spawn":
            atexit.register(_close_all, True)
        else:  # A forked child ends with no exit handlers.
            multiprocessing.util.Finalize(None, _close_all, (False,), exitpriority=0)
