"""How a call is named in errors, and what of it must be the same on all ranks."""

import functools
import hashlib
from typing import Any

import torch

from paceline import _core
from paceline._errors import InputError

_DATA_TYPES = {getattr(torch, name): at for at, name in enumerate(_core.data_types)}
_OPS = {int(getattr(torch.distributed.ReduceOp, name)): name for name in _core.reduce_ops}
_PREMUL_CODE = int(torch.distributed.ReduceOp.RedOpType.PREMUL_SUM)
_PREMUL = "PREMUL_SUM"
_SUMS = ("SUM", "AVG", _PREMUL)


def _signature(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _describe(dtype: torch.dtype | None, shape: tuple[int, ...] | None) -> list[str]:
    if dtype is None:
        return []
    return [str(dtype).removeprefix("torch.") + ("" if shape is None else f" of shape {tuple(shape)}")]


@functools.lru_cache(maxsize=4096)
def collective(
    kind: _core.RequestKind,
    name: str,
    dtype: torch.dtype | None = None,
    shape: tuple[int, ...] | None = None,
    op: str = "",
    root: tuple[int, int] | None = None,
) -> _core.Call:
    """`root` is a rank in the group, and its global one. Dimensions of size 1 need not match."""
    details = _describe(dtype, shape) + [op] * bool(op) + ([f"root {root[1]}"] if root else [])
    text = f"{name}({', '.join(details)})"
    data_type = reduced_as = torch.uint8
    if op and dtype is not None:
        if dtype.is_complex and op not in _SUMS:
            raise InputError(f"{text} asks for a reduction that its type does not have")
        data_type = dtype.to_real() if dtype.is_complex else dtype
        reduced_as = torch.float32 if needs_widening(data_type, op == _PREMUL) else data_type
    if reduced_as not in _DATA_TYPES:
        raise InputError(f"{text} has a type that cannot be reduced")
    signature = _signature(name, dtype, [size for size in shape or () if size != 1], op, root)
    op_code = _core.reduce_ops.index("SUM" if op in ("", _PREMUL) else op)
    return _core.Call(kind, text, signature, root[0] if root else 0, 0, _DATA_TYPES[reduced_as], op_code)


@functools.lru_cache(maxsize=4096)
def point_to_point(
    kind: _core.RequestKind, dtype: torch.dtype, shape: tuple[int, ...], peer: tuple[int, int] | None, tag: int
) -> _core.Call:
    """The types and the sizes must match, but not the shapes."""
    name, direction = ("send", "to") if kind is _core.RequestKind.SEND else ("recv", "from")
    whom = f"rank {peer[1]}" if peer else "any rank"
    text = f"{name}({_describe(dtype, shape)[0]}, {direction} {whom}, tag {tag})"
    return _core.Call(kind, text, _signature(dtype), peer[0] if peer else _core.any_rank, tag, 0, 0)


def needs_widening(dtype: torch.dtype, has_factor: bool) -> bool:
    """To float32, before the reduction. That widens 16-bit floats itself, but they would be rounded after a factor."""
    return bool(dtype.is_floating_point and dtype.itemsize <= 1 + has_factor)


def reduction_of(options: Any) -> tuple[str, Any]:
    """Its name, and a factor for this rank's input, or None."""
    if options is None:
        return "SUM", None
    op = options.reduceOp
    if (code := int(op.op)) == _PREMUL_CODE:
        return _PREMUL, op.__getstate__()[1]
    return _OPS[code], None
