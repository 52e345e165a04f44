"""PyTorch's collectives, as requests to a communicator. Methods have the names and arguments that PyTorch gives."""

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._core import RequestKind
from paceline._errors import Error, InputError
from paceline.torch._backend.base_group import BaseGroup
from paceline.torch._backend.calls import collective, needs_widening, point_to_point, reduction_of
from paceline.torch._backend.memory import NOTHING, Memory, Region, split, split_evenly
from paceline.torch._backend.work import Part, Work

_EXCHANGE = RequestKind.EXCHANGE
_MONITORED_BARRIER_TAG = -1
_SHORT_FORMS = (
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise InputError(f"a collective takes one tensor on each rank, and got {len(tensors)}")
    return tensors[0]


def _require_alike(name: str, tensors: Sequence[Tensor], like: Tensor, times: int | None = None) -> None:
    """They have its type, and so many times its size."""
    for tensor in tensors:
        if tensor.dtype != like.dtype or (times is not None and tensor.numel() != times * like.numel()):
            size = "" if times is None else f" with {times * like.numel()} elements"
            raise InputError(f"{name} needs {like.dtype}{size}, but got {tensor.dtype} of shape {tuple(tensor.shape)}")


def _operand(memory: Memory, tensor: Tensor, factor: Any, reads: bool = True, writes: bool = False) -> Region:
    """Of a reduction."""
    is_narrow = needs_widening(tensor.dtype, factor is not None)
    if is_narrow or (factor is not None and reads):
        tensor = memory.copy_of(tensor, torch.float32 if is_narrow else tensor.dtype, reads, writes)
        if factor is not None and reads:
            on_host = memory.copy_of(factor, factor.dtype, True, False) if isinstance(factor, Tensor) else factor
            memory.on_start(functools.partial(tensor.mul_, on_host), tensor)
    return memory.of(tensor, reads, writes)


def _with_short_forms(method: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch also takes a lone tensor or plain arguments, as in group.broadcast(tensor, 0), and then calls us."""

    @functools.wraps(method)
    def any_form(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        last = next(reversed(kwargs.values())) if kwargs else args[-1] if args else None
        if type(last).__name__.endswith("Options") or isinstance(last, list | None):
            return method(self, *args, **kwargs)
        return getattr(dist.ProcessGroup, method.__name__)(self, *args, **kwargs)

    return any_form


def _as_entry_points(group: type["ProcessGroup"]) -> type["ProcessGroup"]:
    """torch.compile would trace into them."""
    for name, method in list(vars(group).items()):
        if inspect.isfunction(method) and not method.__name__.startswith("_"):
            setattr(group, name, torch.compiler.disable(_with_short_forms(method) if name in _SHORT_FORMS else method))
    return group


@_as_entry_points
class ProcessGroup(BaseGroup):
    def barrier(self, opts: Any = None) -> Work:
        nothing = [NOTHING] * self._size
        return self._start([(collective(_EXCHANGE, "barrier"), nothing, nothing)], Memory(), [], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor, memory, root = _only(tensors), Memory(), self._member(opts.rootRank if opts else 0)
        call = collective(RequestKind.BROADCAST, "broadcast", tensor.dtype, tensor.shape, root=root)
        is_root = root[0] == self._rank
        return self._start([(call, (), [memory.of(tensor, is_root, not is_root)])], memory, tensors, opts)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        if _only(tensors).is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        (op, factor), memory = reduction_of(opts), Memory()
        parts: list[Part] = [
            (
                collective(RequestKind.ALL_REDUCE, "all_reduce", tensor.dtype, tensor.shape, op),
                (),
                [_operand(memory, tensor, factor, writes=True)],
            )
            for tensor in tensors
        ]
        return self._start(parts, memory, tensors, opts)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        if reduction_of(opts)[0] != "SUM":
            raise InputError("a sparse tensor can only be summed")
        own, memory = tensor.detach().coalesce().cpu(), Memory()
        call = collective(_EXCHANGE, f"all_reduce[sparse in {own.sparse_dim()}]", own.dtype, own.shape)
        indices, values = list[Tensor](), list[Tensor]()

        def gather(output: list[Tensor], given: Tensor, memory: Memory) -> Part:
            return call, [memory.of(given)] * self._size, [memory.of(each, False, True) for each in output]

        def parts() -> list[Part]:
            counts, of_counts = torch.empty(self._size, dtype=torch.int64, device="cpu"), Memory()
            self._start([gather(list(counts), counts.new_tensor(own._nnz()), of_counts)], of_counts, [], opts).wait()
            indices.extend(own.indices().new_empty(own.sparse_dim(), count) for count in counts.tolist())
            values.extend(own.values().new_empty(count, *own.values().shape[1:]) for count in counts.tolist())
            return [gather(indices, own.indices(), memory), gather(values, own.values(), memory)]

        def add_up() -> None:
            pairs = zip(indices, values, strict=True)
            terms = (torch.sparse_coo_tensor(*each, own.shape, device="cpu", check_invariants=True) for each in pairs)
            tensor.copy_(functools.reduce(torch.add, terms).coalesce())

        memory.on_finish(add_up, tensor)
        return self._start(parts, memory, [tensor], opts)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor, memory, root = _only(tensors), Memory(), self._member(opts.rootRank if opts else 0)
        op, factor = reduction_of(opts)
        call = collective(RequestKind.REDUCE, "reduce", tensor.dtype, tensor.shape, op, root)
        data = _operand(memory, tensor, factor, writes=root[0] == self._rank)
        return self._start([(call, (), [data])], memory, tensors, opts)

    def _allgather_part(self, outputs: list[Tensor], given: Tensor, memory: Memory) -> Part:
        """Ranks may give different shapes, which the outputs then have."""
        _require_alike("all_gather", outputs, given)
        shapes = {each.shape for each in outputs}
        call = collective(_EXCHANGE, "all_gather", given.dtype, given.shape if len(shapes) == 1 else None)
        return call, [memory.of(given)] * self._size, [memory.of(each, False, True) for each in outputs]

    def allgather(self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = None) -> Work:
        outputs, memory = _only(output_tensors), Memory()
        return self._start([self._allgather_part(outputs, _only(input_tensors), memory)], memory, outputs, opts)

    def allgather_coalesced(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        if any(len(each) != len(inputs) for each in output_lists):
            raise InputError(f"all_gather_coalesced needs {len(inputs)} outputs for each rank")
        memory, outputs = Memory(), [list(each) for each in zip(*output_lists, strict=True)]
        parts = [self._allgather_part(*pair, memory) for pair in zip(outputs, inputs, strict=True)]
        return self._start(parts, memory, [each for of_rank in output_lists for each in of_rank], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        memory, parts = Memory(), list[Part]()
        for output, given in zip(outputs, inputs, strict=True):
            _require_alike("all_gather", [output], given, self._size)
            call = collective(_EXCHANGE, "all_gather", given.dtype, given.shape)
            own = memory.of(given)
            parts.append((call, [own] * self._size, split_evenly(memory.of(output, False, True), self._size)))
        return self._start(parts, memory, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def _with_root(self, root: int, region: Region) -> list[Region]:
        return [region if rank == root else NOTHING for rank in range(self._size)]

    def _gather(self, outputs: list[Tensor], given: Tensor, is_single: bool, opts: Any) -> Work:
        memory, root = Memory(), self._member(opts.rootRank if opts else 0)
        own, regions = memory.of(given), [NOTHING] * self._size
        if root[0] == self._rank:
            _require_alike("gather", outputs, given, self._size if is_single else 1)
            regions = [memory.of(each, False, True) for each in outputs]
            regions = split_evenly(regions[0], self._size) if is_single else regions
        call = collective(_EXCHANGE, "gather", given.dtype, given.shape, root=root)
        return self._start([(call, self._with_root(root[0], own), regions)], memory, outputs, opts)

    def gather(self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = None) -> Work:
        return self._gather(_only(output_tensors or [[]]), _only(input_tensors), False, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._gather([output], input, True, opts)

    def scatter(self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = None) -> Work:
        output, memory, root = _only(output_tensors), Memory(), self._member(opts.rootRank if opts else 0)
        regions = [NOTHING] * self._size
        if root[0] == self._rank:
            _require_alike("scatter", _only(input_tensors), output, 1)
            regions = [memory.of(each) for each in input_tensors[0]]
        call = collective(_EXCHANGE, "scatter", output.dtype, output.shape, root=root)
        own = self._with_root(root[0], memory.of(output, False, True))
        return self._start([(call, regions, own)], memory, output_tensors, opts)

    def reduce_scatter(self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = None) -> Work:
        output, inputs, memory = _only(output_tensors), _only(input_tensors), Memory()
        _require_alike("reduce_scatter", inputs, output)
        op, factor = reduction_of(opts)
        shape = output.shape if len({each.shape for each in inputs}) == 1 else None
        call = collective(RequestKind.REDUCE_SCATTER, "reduce_scatter", output.dtype, shape, op)
        regions = [_operand(memory, each, factor) for each in inputs]
        own = _operand(memory, output, factor, False, True)
        return self._start([(call, regions, [own])], memory, output_tensors, opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        (op, factor), memory, parts = reduction_of(opts), Memory(), list[Part]()
        for output, given in zip(outputs, inputs, strict=True):
            _require_alike("reduce_scatter", [given], output, self._size)
            call = collective(RequestKind.REDUCE_SCATTER, "reduce_scatter", output.dtype, output.shape, op)
            regions = split_evenly(_operand(memory, given, factor), self._size)
            parts.append((call, regions, [_operand(memory, output, factor, False, True)]))
        return self._start(parts, memory, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def alltoall(self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: Any = None) -> Work:
        memory, first = Memory(), _only(input_tensors[:1])
        _require_alike("all_to_all", [*input_tensors, *output_tensors], first)
        inputs = [memory.of(each) for each in input_tensors]
        outputs = [memory.of(each, False, True) for each in output_tensors]
        call = collective(_EXCHANGE, "all_to_all", first.dtype)
        return self._start([(call, inputs, outputs)], memory, output_tensors, opts)

    def _split_rows(self, tensor: Tensor, region: Region, rows: Sequence[int]) -> list[Region]:
        length = len(tensor) if tensor.dim() > 0 else 1
        rows = rows or [length // self._size] * self._size
        if len(rows) != self._size or sum(rows) != length or min(rows) < 0:
            raise InputError(f"all_to_all cannot split {length} rows into {list(rows)} for {self._size} ranks")
        return split(region, (count * (region[1] // max(length, 1)) for count in rows))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        _require_alike("all_to_all", [output], input)
        memory = Memory()
        inputs = self._split_rows(input, memory.of(input), input_split_sizes)
        outputs = self._split_rows(output, memory.of(output, False, True), output_split_sizes)
        return self._start(
            [(collective(_EXCHANGE, "all_to_all", input.dtype), inputs, outputs)], memory, [output], opts
        )

    # As earlier releases of PyTorch call them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        tensor, memory = _only(tensors), Memory()
        call = point_to_point(RequestKind.SEND, tensor.dtype, tensor.shape, self._member(dstRank), tag)
        return self._start_send((call, [memory.of(tensor)], ()), memory, tensors)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int = 0) -> Work:
        tensor, memory, source = _only(tensors), Memory(), None if srcRank is None else self._member(srcRank)
        call = point_to_point(RequestKind.RECEIVE, tensor.dtype, tensor.shape, source, tag)
        return self._start_receive((call, (), [memory.of(tensor, False, True)]), memory, tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Scripts look for gloo's words in its errors."""
        nothing, seconds = [torch.empty(0, device="cpu")], self._seconds if timeout is None else timeout.total_seconds()
        if self._rank > 0:
            try:
                self.send(nothing, 0, _MONITORED_BARRIER_TAG).wait()
                self.recv(nothing, 0, _MONITORED_BARRIER_TAG).wait()
            except Error as error:
                raise Error(
                    f"Rank {self._rank} successfully reached monitoredBarrier, but received errors while waiting for "
                    f"send/recv from rank 0: {error}"
                ) from None
            return
        if seconds <= 0:
            self._communicator.abort(cause := "Rank 0 timed out in monitoredBarrier, which was given no time")
            raise Error(cause)
        deadline = time.monotonic() + seconds
        works = {rank: self.recv(nothing, rank, _MONITORED_BARRIER_TAG) for rank in range(1, self._size)}
        if absent := [str(rank) for rank, work in works.items() if not work.ends_within(deadline - time.monotonic())]:
            who = f"Ranks {', '.join(absent)}" if wait_all_ranks else f"Rank {absent[0]}"
            self._communicator.abort(cause := f"{who} failed to pass monitoredBarrier in {seconds:g} s")
            raise Error(cause)
        for rank, work in works.items():
            work.wait()
            self.send(nothing, rank, _MONITORED_BARRIER_TAG).wait()
