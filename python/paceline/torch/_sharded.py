"""A replica that spans several ranks, as under FSDP2 or tensor parallelism. Each rank's job has its local parts."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist

from paceline._errors import InputError
from paceline.torch._checksums import checksum_of


def is_dtensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "device_mesh")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. FSDP2 may put that in other memory at any time."""
    if not is_dtensor(tensor):
        return tensor
    part = tensor._local_tensor
    return part.wait() if hasattr(part, "wait") else part


def from_local(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(like):
        return part
    if part.shape != local(like).shape:
        raise InputError("the optimizer has state that is sharded otherwise than its parameter, which is not supported")
    kind = sys.modules["torch.distributed.tensor"].DTensor
    return kind.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """Of one that has a gradient. A partial sum is first completed within the replica, as an optimizer would."""
    if is_dtensor(parameter) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return local(parameter.grad)


def describe_part(tensor: torch.Tensor) -> str:
    if not is_dtensor(tensor):
        return ""
    return f", placed {list(tensor.placements)} at {list(tensor.device_mesh.get_coordinate())} of its mesh"


class LocalParts(Sequence[torch.Tensor]):
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    @overload
    def __getitem__(self, at: int) -> torch.Tensor: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[torch.Tensor]: ...
    def __getitem__(self, at: int | slice) -> Any:
        return LocalParts(self._tensors[at]) if isinstance(at, slice) else local(self._tensors[at])


def _fsdp_modules_in(module: torch.nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [each for each in module.modules() if isinstance(each, kind)]


def reshard(module: torch.nn.Module) -> None:
    """After a pass with no backward, FSDP2 keeps whole parameters, and would not see that the parts have changed."""
    for each in _fsdp_modules_in(module):
        each.reshard()


def _groups_of(tensor: torch.Tensor) -> Iterator[tuple[dist.ProcessGroup, bool]]:
    """Of its mesh's dimensions, and whether it is whole along each."""
    for dimension, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if tensor.device_mesh.size(dimension) > 1:
            yield tensor.device_mesh.get_group(dimension), placement.is_replicate()


def _ranks_of(group: dist.ProcessGroup) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(group))


class Sharding:
    """Ranks of a replica that each hold a whole parameter, as a norm under tensor parallelism, are in different jobs.

    Those may read at different times, so the lowest rank's copy counts.
    """

    def __init__(self, module: torch.nn.Module, parameters: Mapping[str, torch.Tensor], group: Any) -> None:
        self.is_sharded = any(map(is_dtensor, parameters.values()))
        self._fsdp_modules = _fsdp_modules_in(module)
        self._parameters = parameters
        self._groups = {_ranks_of(each): each for tensor in parameters.values() for each, _ in _groups_of(tensor)}
        self._replicated: list[tuple[dist.ProcessGroup, list[str]]] = []
        for ranks in self._groups:
            if len(shared := ranks & _ranks_of(group or dist.group.WORLD)) > 1:
                raise InputError(
                    f"the model is sharded over the ranks {sorted(shared)}, which are also the job's workers; give "
                    "prepare() the `group` of the ranks that hold the same part, and shard over the other dimensions"
                )

    def reshard(self) -> None:
        for module in self._fsdp_modules:
            module.reshard()

    def _may_be_whole_on(self, ranks: Collection[int], parameter: torch.Tensor) -> bool:
        if not is_dtensor(parameter):  # One that FSDP2 was told to ignore has each rank's own gradient.
            return not self._fsdp_modules
        return all(is_whole or len(_ranks_of(each) & set(ranks)) == 1 for each, is_whole in _groups_of(parameter))

    def find_replicated(self) -> None:
        """All ranks of the replica call it. A parameter that they start with other values is each rank's own."""
        for ranks, group in self._groups.items():
            own = {
                (name, checksum_of([local(each)]))
                for name, each in self._parameters.items()
                if each.requires_grad and self._may_be_whole_on(ranks, each)
            }
            dist.all_gather_object(everyones := [own] * len(ranks), own, group)
            if names := sorted(name for name, _ in set.intersection(*everyones)):
                self._replicated.append((group, names))

    def broadcast_replicated(self) -> Iterator[tuple[str, torch.Tensor]]:
        """All ranks of the replica call it. Yields values that this one is to take before it asks for more."""
        for group, names in self._replicated:
            parts = [local(self._parameters[name]).detach() for name in names]
            flat = torch.cat([each.reshape(-1).float() for each in parts])
            dist.broadcast(flat, dist.get_global_rank(group, 0), group)
            if group.rank() > 0:
                pieces = flat.split([each.numel() for each in parts])
                yield from (
                    (name, each.view(part.shape)) for name, part, each in zip(names, parts, pieces, strict=True)
                )
