from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from paceline._options import Role
from paceline._plans import Plan
from paceline._sparse import RowSpec

# A tensor's name, shape, first values and depth, whether it is spared compression, what its floats hold, and whether
# weights_on_host() is called for it.
_Counts = tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.uint64]]  # Keys, their pushes and their ages.
_Declaration = tuple[str, Sequence[int], NDArray[np.float32] | None, int, bool, Halves, bool, Sequence[int]]
_Slots = Mapping[str, Mapping[str, NDArray[np.float32]]]  # By tensor, and then by name.

class StepResult:
    """What came of a push or a pull."""

    staleness: Final[int]
    """How many clocks the slowest worker's updates lag in the weights that were read."""
    bytes_pushed: Final[int]
    chunks_refused: Final[int]
    """Chunks that a shard dropped, because they or their result were not finite."""
    chunks_dropped: Final[int]
    """Chunks that came too late for a quorum."""
    looked_ahead: Final[bool]
    """The weights that were read are a prediction, which is not to be saved or evaluated."""
    incomplete: Final[bool]
    """A process was lost, and some chunks missed this update."""
    _cut_due: Final[bool]

class Halves(Enum):
    """What each float of a tensor holds: itself, or two 16-bit values."""

    NONE = 0
    BF16 = 1
    FP16 = 2

class Table:
    """Tensors are numbered as they were declared. A view is flat, and speaks DLPack."""

    @property
    def clock(self) -> int: ...
    @property
    def samples(self) -> int: ...
    def weights(self, tensor: int, /) -> object: ...
    def gradient(self, tensor: int, /) -> object: ...
    def weights_on_host(self, tensor: int, /) -> object: ...
    def set_push_order(self, tensors: Sequence[int], /) -> None: ...
    def fragment_of(self, tensor: int, /) -> int: ...
    def begin(self, samples: int, /, fragment: int | None = None) -> None:
        """It may return at once; finish() raises its errors."""
    def ready(self, tensor: int, /) -> None: ...
    def unused(self, tensor: int, /) -> None: ...
    def finish(self) -> StepResult: ...
    def push_pull(self, samples: int, /) -> StepResult: ...
    def push(self, samples: int, /) -> StepResult: ...
    def pull(self) -> StepResult: ...
    def pull_stored(self) -> StepResult: ...
    def skip_look_ahead(self, skips: bool, /) -> None: ...

class ClockResult:
    """What came of the reads and the push of one clock of a sparse table."""

    staleness: Final[int]
    """The most clocks by which a row that was read could lag."""
    rows_cached: Final[int]
    rows_fetched: Final[int]
    rows_prefetched: Final[int]
    messages: Final[int]
    """To the shards."""
    bytes_pushed: Final[int]
    rows_refused: Final[int]
    """Rows that stay as they were, since the result would not have been finite or within an integer's range."""
    _cut_due: Final[bool]

class Rows:
    """A sparse table. All arrays are flat."""

    @property
    def clocks(self) -> int: ...
    @property
    def samples(self) -> int: ...
    def read(self, keys: NDArray[np.uint64], into: NDArray[np.uint8], staleness: int | None, /) -> None: ...
    def inc(self, keys: NDArray[np.uint64], rows: NDArray[np.uint8], /) -> None: ...
    @property
    def stored(self) -> int:
        """How many rows the shards hold, as of their last answers."""
    def prefetch(self, keys: NDArray[np.uint64], is_for_next_clock: bool, /) -> None: ...
    def clock(self, samples: int, /) -> ClockResult: ...
    def export(
        self,
    ) -> tuple[
        NDArray[np.uint64],
        NDArray[Any],
        dict[str, NDArray[np.float32]],
        NDArray[np.uint32],
        NDArray[np.uint64],
        _Counts,
    ]:
        """Keys, rows, the rule's slots, each row's count of updates and its age, and the counts of other keys."""
    def restore(
        self,
        keys: NDArray[np.uint64],
        rows: NDArray[np.float32],
        slots: Mapping[str, NDArray[np.float32]],
        steps: NDArray[np.uint32],
        ages: NDArray[np.uint64],
        counts: _Counts,
        /,
    ) -> None: ...

class Pushes:
    """Begins to end a clock of each table, with keys, their increments, and a factor on the rule's learning rate."""

    def __init__(
        self, pushes: Sequence[tuple[Rows, NDArray[np.uint64], NDArray[np.uint8], float]], samples: int, /
    ) -> None: ...
    def finish(self) -> None:
        """It raises only once all are done."""

class Subscriber:
    width: Final[int]
    holds_integers: Final[bool]
    shapes: Final[dict[str, list[int]]]
    version: Final[int]
    clocks: Final[dict[int, int]]
    def read(self, keys: NDArray[np.uint64], into: NDArray[np.uint8], /) -> None: ...
    def pull(self) -> bool: ...
    def weights(self, tensor: str, /) -> NDArray[np.float32]:
        """A flat copy."""

def subscribe(host: Host, role: Role, names: Sequence[str], /) -> Subscriber:
    """To the first of those tables that the job has."""

class Draft:
    """A checkpoint that appears whole or not at all: a file, or a folder with parts."""

    def __init__(self, path: Path, sharded: bool, /) -> None: ...
    @property
    def file(self) -> Path: ...
    def commit(self) -> None: ...
    def discard(self) -> None: ...
    @staticmethod
    def revoke_all(path: Path | str, sharded: bool, /) -> None:
        """Those of a lost writer, which may only be frozen, and must not replace a later checkpoint as it wakes."""

class Pin:
    """Some tables as they were. One of these may be called, once."""

    def save(self, path: str, sharded: bool, incremental: bool, /) -> None: ...
    def extend_chain(self, checkpoint: Draft, last: Path, offset: int, size: int, /) -> None:
        """Before write(): makes it incremental, on the manifest that lies there in `last`, if one does."""
    def write(self, file: Path, checkpoint: Draft, /) -> None:
        """If `checkpoint` is sharded, owners write their parts there."""

class SavedState:
    def table_names(self) -> set[str]: ...

class Worker:
    @property
    def rank(self) -> int: ...
    @property
    def live_workers(self) -> int:
        """Unlike members(), it follows those who leave between cuts."""
    def members(self) -> list[int]: ...
    def lost(self) -> int: ...
    def asked_to_stop(self) -> bool: ...
    def set_samples(self, samples: int, /) -> None:
        """The job's, for its status and metrics, where a push counts as one."""
    def set_blocked(self, is_blocked: bool, /) -> None:
        """Whether the script waits for other ranks outside this job."""
    def dense(
        self,
        name: str,
        tensors: Sequence[_Declaration],
        plan: Plan,
        gpu_and_stream: tuple[int, int] | None,
        /,
    ) -> Table: ...
    def sparse(self, name: str, rows: RowSpec, plan: Plan, /) -> Rows: ...
    def record_value(self, name: str, value: float, samples: int, /) -> None: ...
    def record_text(self, name: str, text: str, /) -> None: ...
    def mark(self, text: str, /) -> None: ...
    def reduce_on_host(self) -> None: ...
    def call_cut(self) -> None: ...
    def cut(self, state: bytes, /, load: SavedState | None = None) -> None: ...
    def replan(self, table: Table, plan: Plan, state: bytes, /) -> None: ...
    def pin(self, state: bytes | None, tables: Sequence[str], /) -> Pin:
        """At a cut, or without a state while the others wait. With no tables, it pins all."""
    def weights(
        self, table: Table, values: Mapping[str, NDArray[np.float32]], slots: _Slots, samples: int, /
    ) -> SavedState:
        """The table's other tensors become zeros."""
    def slots(self, table: Table, state: bytes, /) -> _Slots: ...
    def open(self, path: str, /) -> SavedState: ...
    def open_rows(self, path: Path, offset: int, size: int, /) -> SavedState: ...
    def install_rows(self, saved: SavedState, /) -> None: ...
    def reduce(self, function: Callable[[dict[int, bytes]], bytes], /) -> bytes:
        """One worker runs it on what each member brought to the last cut, where a newcomer has brought nothing."""
    def send(self, ranks: set[int], data: memoryview, /) -> None: ...
    def receive(self, rank: int, /) -> bytes | None:
        """None if a process was lost meanwhile."""
    def refuse(self, cause: str, /) -> None:
        """Fails the job, so that every worker raises InputError."""
    def leave(self) -> None: ...

class Host:
    def start_coordinator(self, role: Role, /) -> str: ...
    def new_coordinator(self) -> str: ...
    def start_shard(self, role: Role, /) -> None: ...
    def post_notice(self, listening: str, role: Role, /) -> None: ...
    def find_coordinator(self, role: Role, notice: str, /) -> str:
        """An address in the notice, or else in the one that was posted under the job's name."""
    def find_route(self, role: Role, /) -> str:
        """Waits for all ranks, and returns the coordinator's address for this one."""
    def status(self, role: Role, /) -> tuple[str, bool, int]:
        """The job's name, whether it has started, and how many workers it has or waits for."""
    def status_table(self, place: str, /) -> list[str]:
        """For people. The place is a run folder, or HOST:PORT."""
    def progress(self, role: Role, /) -> list[tuple[int, int, float, int]]:
        """The fields of a WorkerStatus for each worker that has not left."""
    def join(self, role: Role, /) -> Worker: ...
    def servers_end_within(self, seconds: float, /) -> bool: ...
    def ask_to_stop(self, role: Role, /) -> None: ...
    def wait_for_servers(self) -> None: ...
    def wait_for_servers_at_exit(self) -> bool: ...
    def halt(self, cause: str, is_input_error: bool, /) -> None: ...

class Draws:
    def next(self, count: int, /) -> tuple[list[int], list[float]]:
        """Samples, and their weights if it is loss-aware."""
    def note(self, samples: Sequence[int], losses: Sequence[float], /) -> None: ...

class Dealer:
    def __init__(
        self,
        labels: NDArray[np.uint32],
        features: NDArray[np.uint8] | NDArray[np.float32] | None,
        sharding: str,
        clusters: int,
        seed: int,
        /,
    ) -> None: ...
    def deal(self, workers: int, /) -> list[int]:
        """The sizes of the parts."""
    def draws(self, batching: str, rank: int, drawn: int, /) -> Draws: ...

class RequestKind(Enum):
    """See Request::Kind for the memory that each takes."""

    EXCHANGE = 0
    BROADCAST = 1
    ALL_REDUCE = 2
    REDUCE = 3
    REDUCE_SCATTER = 4
    SEND = 5
    RECEIVE = 6

class Call:
    """A request without its memory. The last two are places in `data_types` and `reduce_ops`."""

    def __init__(
        self, kind: RequestKind, text: str, signature: int, root: int, tag: int, data_type: int, op: int, /
    ) -> None: ...

class Request:
    is_done: Final[bool]
    source: Final[int]
    """Of a receive that is done."""

class Communicator:
    @staticmethod
    def open(role: Role, global_ranks: Sequence[int], /) -> Communicator: ...
    address: Final[str]
    def dial(self, notices: Sequence[str], hosts: Sequence[str], /) -> None: ...
    def accept(self) -> list[str]:
        """Once all ranks have dialled. Returns lines for the log."""
    def submit(self, call: Call, inputs: Sequence[tuple[int, int]], outputs: Sequence[tuple[int, int]], /) -> Request:
        """Takes addresses and sizes, which must stay valid until it is done. It starts with any of the next three."""
    def poll(self, request: Request, /) -> bool: ...
    def wait(self, request: Request, seconds: float, /) -> bool: ...
    def finish(self, request: Request, seconds: float, fails_group: bool, /) -> None:
        """Raises the request's error, or after so many seconds one that says whom it waits for."""
    def abort(self, cause: str, /) -> None: ...
    def close(self) -> None: ...

any_rank: int
data_types: list[str]
reduce_ops: list[str]
transports: list[str]
shardings: list[str]
batchings: list[str]

def find_checkpoint(path: Path | str, /) -> Path | None: ...
def initial_rows(rows: RowSpec, keys: NDArray[np.uint64], /) -> NDArray[np.float32]: ...
def reads_values(sharding: str, /) -> bool: ...
def make_report(runs: Sequence[str], page: str, traces: bool, /) -> list[str]: ...
def check_role(role: Role, /) -> None: ...
def check_plan(plan: Plan, /) -> None: ...
def adam_push_scale(share: float, rounds: float, /) -> float:
    """The factor on a push that stands for `share` of a round, after so many `rounds`."""

def network_identity() -> str: ...
def notice_text(listening: str, role: Role, /) -> str: ...
def address_beside(listening: str, role: Role, /) -> str:
    """The address for a further role of this process, whose first listens on `listening`."""

def address_on(interface: str, /) -> str: ...
def split_address(text: str, /) -> tuple[str, int]: ...
def listening_address(wanted: str, on_one_host: bool, /) -> str: ...
def detect_launch() -> tuple[int, int, str, bool] | None:
    """Under srun, mpirun or mpiexec: the task, their number, the job's key, if any, and whether all are on one host."""

def detect_pods() -> tuple[int, int, str] | None:
    """This pod's index, the number of pods, and a name for their job."""

class Pod:
    """Tells the other pods where each job's coordinator is."""

    @staticmethod
    def open() -> Pod:
        """Once in a process."""
    def announce(self, host: Host, role: Role, /) -> None:
        """It follows the coordinator through the roles that the host starts afterwards."""
    def find_job(self, host: Host, role: Role, /) -> tuple[str, bool]:
        """Its coordinator, which is empty if this pod is to start one, and whether it has started."""
    def can_hand_over(self, host: Host, role: Role, /) -> bool: ...

certified_name: str

def batch_credentials(secret: str | None, /) -> tuple[str, str]:
    """The root certificate, and the header `authorization`. None is the usual secret, and empty that of the file."""

class KeyExchange:
    def public_key(self) -> list[int]: ...
    def shared_key(self, others: Sequence[int], /) -> list[int]: ...
