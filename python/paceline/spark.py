"""Runs a function as one job on a Spark cluster. See docs/reference/spark.md."""

import base64
import contextlib
import json
import os
import pickle
import re
import secrets
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pyarrow
from pyspark import BarrierTaskContext, cloudpickle
from pyspark.sql import DataFrame, SparkSession

from paceline import _core
from paceline._errors import Error, InputError
from paceline._launchers import SERVICE_SECRET, Place, launched_as
from paceline._lifetime import close_all

__all__ = ["run"]

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.2
_PIECE_BYTES = 1 << 24  # Of a result. A cell of Spark ends at 2 GiB.
_MAX_EXCEPTION_BYTES = 1 << 16


def run(
    function: Callable[..., _Result],
    workers: int,
    *,
    data: DataFrame | None = None,
    spark: SparkSession | None = None,
    slots_seconds: float = 30,
) -> list[_Result]:
    """Calls `function` in `workers` tasks of one barrier stage, and returns their results by rank.

    The tasks have torchrun's variables, and a secret of their own. With `data`, each call is given its share of the
    rows as a pyarrow.Table. The first exception in a task is raised here. Executors that are still starting are awaited
    for `slots_seconds`.
    """
    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise InputError(f"workers is {workers!r}, but must be a whole number from 1")
    if data is not None and not isinstance(data, DataFrame):
        raise InputError(f"data is a {type(data).__name__}, but must be a Spark DataFrame")
    spark = spark or (data.sparkSession if data is not None else SparkSession.getActiveSession())
    if spark is None:
        raise InputError("there is no Spark session; make one with SparkSession.builder.getOrCreate()")
    _require_slots(spark, workers, slots_seconds)
    frame = spark.range(0, workers, 1, workers) if data is None else data.repartition(workers)
    takes_data = data is not None
    # Spark passes on only the text of a failure. That may quote the data, which must not pass for a record.
    marker = f"record {secrets.token_hex(16)}: "

    def task(batches: Iterator[pyarrow.RecordBatch]) -> Iterator[pyarrow.RecordBatch]:
        return _run_task(function, batches, takes_data, marker)

    try:
        rows = frame.mapInArrow(task, "rank int, piece binary", barrier=True).collect()
    except Exception as failure:
        if found := re.search(marker + "([A-Za-z0-9+/=]+)", str(failure)):
            raise _exception_in(found[1]) from None
        raise
    return [pickle.loads(b"".join(row.piece for row in rows if row.rank == rank)) for rank in range(workers)]


def _require_slots(spark: SparkSession, workers: int, seconds: float) -> None:
    """Spark itself would try for ten minutes."""
    if not hasattr(spark, "_jsc"):
        raise InputError("this session is of Spark Connect, which cannot count its slots; run on the cluster's driver")
    context = spark.sparkContext._jsc.sc()
    profile = context.resourceProfileManager().defaultResourceProfile()
    deadline = time.monotonic() + (0 if context.isLocal() else seconds)
    while (slots := context.maxNumConcurrentTasks(profile)) < workers:
        if time.monotonic() >= deadline:
            raise InputError(
                f"the job has {workers} workers, but Spark has slots for {slots} tasks at a time; lower workers, or "
                "give Spark more executors or cores, with dynamic allocation off"
            )
        time.sleep(_POLL_SECONDS)


def _run_task(
    function: Callable[..., object], batches: Iterator[pyarrow.RecordBatch], takes_data: bool, marker: str
) -> Iterator[pyarrow.RecordBatch]:
    context = BarrierTaskContext.get()
    rank, size = context.partitionId(), len(context.getTaskInfos())
    share = list(batches)
    try:
        if takes_data and not share:
            raise InputError(f"worker {rank} has no rows; give fewer workers, or more data")
        with _environment(_variables(context)), launched_as(Place(rank, size, context.allGather)):
            value = function(pyarrow.Table.from_batches(share)) if takes_data else function()
            result = cloudpickle.dumps(value)
            # After a failure these stay open, so that Spark hears of the cause before any peer fails of it.
            close_all()
            _destroy_process_group()
    except BaseException as error:
        if isinstance(error, SystemExit):
            error = Error(f"the function called sys.exit({error.code!r}); return from it instead")
        raise Error(f"worker {rank} failed; {marker}{_record_of(error, rank)}") from error
    for start in range(0, len(result), _PIECE_BYTES):
        piece = result[start : start + _PIECE_BYTES]
        yield pyarrow.record_batch({"rank": pyarrow.array([rank], pyarrow.int32()), "piece": [piece]})


def _variables(context: BarrierTaskContext) -> dict[str, str]:
    rank = context.partitionId()
    hosts = [info.address.rpartition(":")[0].strip("[]") for info in context.getTaskInfos()]
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = context.allGather(str(probe.getsockname()[1]))[0]
    # A script picks its GPU by this. CUDA_VISIBLE_DEVICES would come too late for a process that Spark uses again.
    gpus = context.resources().get("gpu")
    has_gpu = gpus is not None and gpus.addresses[0].isdecimal()
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(hosts)),
        "LOCAL_RANK": gpus.addresses[0] if has_gpu else str(hosts[:rank].count(hosts[rank])),
        "LOCAL_WORLD_SIZE": str(hosts.count(hosts[rank])),
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": port,
        SERVICE_SECRET: os.environ.get("PACELINE_SECRET", ""),
        "PACELINE_SECRET": _agree_on_secret(rank, context.allGather),
    }


def _agree_on_secret(rank: int, gather: Callable[[str], list[str]]) -> str:
    """Rank 0 makes it, and encrypts it for each rank. So it is in nothing that Spark sends, stores or logs."""

    def masked(value: bytes, key: list[int]) -> bytes:
        return bytes(one ^ other for one, other in zip(value, exchange.shared_key(key), strict=True))

    exchange = _core.KeyExchange()
    keys = [json.loads(text) for text in gather(json.dumps(exchange.public_key()))]
    secret = secrets.token_bytes(len(keys[0]))
    sealed = gather(json.dumps([masked(secret, key).hex() for key in keys]) if rank == 0 else "")[0]
    return masked(bytes.fromhex(json.loads(sealed)[rank]), keys[0]).hex()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _destroy_process_group() -> None:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def _record_of(error: BaseException, rank: int) -> str:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    trace = "".join(traceback.format_exception(error))[-_MAX_EXCEPTION_BYTES:]
    summary = traceback.format_exception_only(error)[0].strip()[:_MAX_EXCEPTION_BYTES]
    record = (pickled if len(pickled) <= _MAX_EXCEPTION_BYTES else b"", summary, f"On worker {rank}:\n{trace}")
    return base64.b64encode(pickle.dumps(record)).decode()


def _exception_in(record: str) -> BaseException:
    pickled, summary, note = pickle.loads(base64.b64decode(record))
    error: BaseException = Error(summary)
    with contextlib.suppress(Exception):
        error = pickle.loads(pickled)
    error.add_note(note)
    return error
