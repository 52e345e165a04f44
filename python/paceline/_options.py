import os
from dataclasses import dataclass
from typing import TypedDict

LATE = 2**32 - 1  # The rank of a worker that joins a running job.


class Options(TypedDict, total=False):
    """How a worker finds its job; see docs/pytorch.md."""

    coordinator: str
    rank: int
    job: str
    transport: str
    encryption: str
    address: str
    advertise: str
    interface: str
    shards: int
    replicas: int
    min_workers: int
    join_seconds: float
    silence_seconds: float
    wait_seconds: float
    out: str | os.PathLike[str]
    trace: bool


@dataclass(frozen=True)
class Role:
    """What the runtime is told when one of its roles starts."""

    coordinator: str = ""
    rank: int = 0
    workers: int = 1
    min_workers: int = 1
    shards: int = 1
    replicas: int = 0
    job: str = ""
    transport: str = "auto"
    encryption: str = "auto"
    address: str = ""
    advertise: str = ""
    join_seconds: float = 600  # Scripts load data and models first, and some ranks take much longer.
    silence_seconds: float = 10
    wait_seconds: float = 600
    out: str = ""
    trace: bool = False


def link_settings() -> dict[str, str]:
    """From the environment."""
    return {name: os.environ.get(f"PACELINE_{name.upper()}") or "auto" for name in ("transport", "encryption")}
