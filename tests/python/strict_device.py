"""The strict GPU of tests/gpu/strict_gpu.hpp, with the streams and events of torch.cuda. See strict_torch.py."""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
from pathlib import Path

import torch

MODULES = Path(os.environ.get("STRICT_GPU_MODULES") or Path(__file__).parents[2] / "build/release/tests/strict")
LIBRARY = MODULES / "libpaceline_cuda.so"
GPU = torch.device("cuda", 0)

host_waits = []  # Of the script's thread, by the function that made each.
_Work = ctypes.CFUNCTYPE(None, ctypes.c_uint64)
_numbers, _given, _faults = itertools.count(), {}, []
_current = threading.local()


@functools.cache
def library():
    loaded, pointer = ctypes.CDLL(str(LIBRARY)), ctypes.c_void_p
    for name, result, arguments in (
        ("allocate", pointer, [ctypes.c_size_t]),
        ("holds", ctypes.c_bool, [pointer]),
        ("make_stream", pointer, []),
        ("handle", pointer, [pointer]),
        ("give", None, [pointer, _Work, ctypes.c_uint64]),
        ("make_event", pointer, []),
        ("record", None, [pointer, pointer]),
        ("has_fired", ctypes.c_bool, [pointer]),
        ("follow", None, [pointer, pointer, ctypes.c_char_p]),
        ("wait", None, [pointer, ctypes.c_char_p]),
    ):
        function = getattr(loaded, f"strict_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def caller():
    """The innermost function of Paceline's that is running, which is a wait's name."""
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("paceline."):
        frame = frame.f_back
    return frame.f_code.co_qualname if frame else "the script"


def count_host_wait():
    if threading.current_thread() is threading.main_thread():
        host_waits.append(caller())


@_Work
def _do(number):
    try:
        _given.pop(number)()
    except Exception as error:
        _faults.append(error)


class Event:
    def __init__(self, blocking=False):
        self.pointer = library().strict_make_event()

    def record(self, stream):
        library().strict_record(stream.pointer, self.pointer)

    def query(self):
        return library().strict_has_fired(self.pointer)

    def synchronize(self, name=None):
        count_host_wait()
        library().strict_wait(self.pointer, (name or caller()).encode())
        if _faults:
            raise _faults[0]


class Stream:
    device = GPU

    def __init__(self, device=None):
        self.pointer = library().strict_make_stream()
        self.cuda_stream = library().strict_handle(self.pointer)

    def give(self, work):
        _given[number := next(_numbers)] = work
        library().strict_give(self.pointer, _do, number)

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        library().strict_follow(self.pointer, event.pointer, caller().encode())

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self, name=None):
        self.record_event().synchronize(name)


@functools.cache
def default_stream():
    return Stream()


def current_stream(device=None):
    return getattr(_current, "stream", None) or default_stream()


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    _current.stream = chosen or before
    try:
        yield
    finally:
        _current.stream = before
