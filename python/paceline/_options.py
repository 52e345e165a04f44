import os
import sys
from dataclasses import dataclass, field, replace
from typing import TypedDict

LATE = 2**32 - 1  # The rank of a worker that joins a running job.


class Options(TypedDict, total=False):
    """How a worker finds its job; see docs/reference/pytorch.md."""

    coordinator: str
    rank: int
    job: str
    transport: str
    encryption: str
    rdma: dict[str, str | int | bool]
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
    metrics: str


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
    rdma: dict[str, str | int | bool] = field(default_factory=dict)
    address: str = ""
    advertise: str = ""
    join_seconds: float = 600  # Scripts load data and models first, and some ranks take much longer.
    silence_seconds: float = 10
    wait_seconds: float = 600
    out: str = ""
    trace: bool = False
    metrics: str = ""


def near_current_gpu(role: Role) -> Role:
    """It starts no CUDA, which would break a later fork."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or not isinstance(role.rdma, dict):
        return role
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    if not hasattr(gpu, "pci_bus_id"):  # An older PyTorch does not say.
        return role
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    return replace(role, rdma={"near": address, **role.rdma})


def link_settings() -> dict[str, str]:
    """From the environment."""
    return {name: os.environ.get(f"PACELINE_{name.upper()}") or "auto" for name in ("transport", "encryption")}
