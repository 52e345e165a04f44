"""Runs a function as the ranks of a job. They are forked, which saves each the seconds of importing PyTorch."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist

PATIENCE_S = 120
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def proc_entries(kind):
    return len(list(Path("/proc/self", kind).iterdir()))


def take_device():
    if (device := os.environ["TEST_DEVICE"]) != "cpu":
        torch.set_default_device(device)
        torch.backends.cudnn.enabled = False  # It rounds to TF32, and adds in any order.


def _run(function, rank, size, folder, backend):
    # After a fork, the first thread to ask rebuilds PyTorch's thread pool, without a lock, and one that asks meanwhile
    # aborts. Autograd starts several at once, so this one asks first.
    torch.set_num_threads(1)
    take_device()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    try:
        if rank < size:
            dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
        torch.save(function(rank), folder / f"{rank}.result")
    except BaseException as error:
        is_pytests = isinstance(error, pytest.fail.Exception)  # Which cannot be pickled.
        torch.save(AssertionError(error.msg) if is_pytests else error, folder / f"{rank}.result")
        raise


@contextlib.contextmanager
def started(function, size, outsiders=0, backend="gloo"):
    """Outsiders have the next ranks, and are in no process group."""
    with tempfile.TemporaryDirectory() as name:
        fork = multiprocessing.get_context("fork")
        ranks = range(size + outsiders)
        processes = [fork.Process(target=_run, args=(function, rank, size, Path(name), backend)) for rank in ranks]
        try:
            for process in processes:
                process.start()
            yield processes, Path(name)
        finally:
            for process in processes:
                process.kill()
                process.join()


def outcomes(function, size, outsiders=0, backend="gloo"):
    """What each rank returned or raised; None for one that was killed."""
    with started(function, size, outsiders, backend) as (processes, folder):
        wait_for(lambda: not any(process.is_alive() for process in processes))
        assert {process.exitcode for process in processes} <= {0, 1, -9}
        files = [folder / f"{rank}.result" for rank in range(len(processes))]
        return [torch.load(file, "cpu", weights_only=False) if file.exists() else None for file in files]


def results(function, size, outsiders=0, backend="gloo"):
    values = outcomes(function, size, outsiders, backend)
    for value in values:
        if isinstance(value, BaseException):
            raise value
    return values


def apart(function):
    """Its result, from a process of its own. On a GPU this one must never train, since CUDA does not survive a fork."""
    return results(lambda _: function(), 0, outsiders=1)[0]


def tell(name, text=""):
    Path(f"{name}.part").write_text(text)
    Path(f"{name}.part").rename(name)


def hear(name):
    wait_for(Path(name).exists)
    return Path(name).read_text()


def die():
    os.kill(os.getpid(), 9)


def wait_for_backups(job, shards_lost):
    def are_whole():
        status = subprocess.run(
            [sys.executable, "-m", "paceline", "status", job.coordinator], capture_output=True
        ).stdout
        return b"shards lost: %d" % shards_lost in status and b"without a backup" not in status

    wait_for(are_whole)


@contextlib.contextmanager
def servers(*arguments):
    """Yields the process of `python -m paceline serve`, and its address."""
    command = [sys.executable, "-m", "paceline", "serve", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()
