"""Has PyTorch take the strict GPU for cuda:0, in a process that is then good for nothing else.

A tensor there lies in the strict GPU's memory, which faults if the host touches it. To PyTorch's C++ it is a CPU
tensor, and to Python a CUDA one. Each operation on it is given to the current stream, and so runs as late as it may,
with the CPU's kernel. Whatever would make the host wait for a real GPU is counted in strict_device.host_waits.
"""

import contextlib
import ctypes
import functools
import os
import threading

import strict_device
import torch
from strict_device import GPU, count_host_wait, current_stream, library
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from paceline import _core

_aten, _plain = torch.ops.aten, torch._C.TensorBase
_CPU = torch.device("cpu")
_BLOCKING_COPY = "a blocking copy"
_pinned = {}  # Storages, by address. These, and the tables below, are never freed.
_tables = []


def _address(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and not tensor.is_meta else 0


def is_strict(tensor):
    return library().strict_holds(_address(tensor))


def _tensor_at(address, size_bytes, like, offset):
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size_bytes)
    return torch.empty(0, dtype=like.dtype, device=_CPU).set_(storage, offset, like.shape, like.stride())


def _allocate(like):
    size_bytes = like.untyped_storage().nbytes()
    return _tensor_at(library().strict_allocate(size_bytes), size_bytes, like, like.storage_offset())


def _for_later(tensor):
    """Work holds no reference, as on a GPU. What is neither there nor pinned is read at once."""
    if not (is_strict(tensor) or _address(tensor) in _pinned):
        return tensor.detach().clone()
    alias = _tensor_at(_address(tensor), tensor.untyped_storage().nbytes(), tensor, tensor.storage_offset())
    return alias.conj() if tensor.is_conj() else alias


def _copy(to, source, non_blocking=False):
    on_host = [each for each in (to, source) if not is_strict(each)]
    blocks = bool(on_host) and not (non_blocking and _address(on_host[0]) in _pinned)
    target = to.detach() if blocks and not is_strict(to) else _for_later(to)
    current_stream().give(functools.partial(target.copy_, _for_later(source)))
    if blocks:
        current_stream().synchronize(_BLOCKING_COPY)
    return to


def _give(operation, args, kwargs):
    """Its results' shapes come from a run on meta tensors, which fails for one whose shapes need the values."""
    originals = {}

    def to_meta(tensor):
        assert is_strict(tensor) or tensor.numel() == 0 or tensor.dim() == 0, f"{operation} mixes devices"
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor, meta
        return meta

    def on(device):
        return {"device": device} if "device" in kwargs else {}

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs | on("meta")))
    shapes = operation(*meta_args, **meta_kwargs)
    results = tree_map_only(
        torch.Tensor,
        lambda each: originals.get(id(each), [None])[0] if id(each) in originals else _allocate(each),
        shapes,
    )
    pairs = zip(tree_leaves(results), tree_leaves(shapes), strict=True)
    new = [
        _for_later(each) if isinstance(shape, torch.Tensor) and id(shape) not in originals else None
        for each, shape in pairs
    ]
    late_args, late_kwargs = tree_map_only(torch.Tensor, _for_later, (args, kwargs | on(_CPU)))

    def work():
        for target, value in zip(new, tree_leaves(operation(*late_args, **late_kwargs)), strict=True):
            if target is not None and value is not None:
                target.copy_(value)

    current_stream().give(work)
    return results


class _Dispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("pin_memory"):
            result = operation(*args, **kwargs | {"pin_memory": False})
            _pinned[_address(result)] = result.untyped_storage()
            return result
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        device = (kwargs.get("device") or _CPU).type
        only_views = operation.is_view or operation in (
            _aten._unsafe_view.default,
            _aten.set_.source_Storage_storage_offset,
        )
        if only_views or device == "meta" or not (device == "cuda" or any(map(is_strict, tensors))):
            return operation(*args, **kwargs)
        if operation is _aten.copy_.default:
            return _copy(*args, **kwargs)
        if operation is _aten._to_copy.default and not is_strict(args[0]):
            to = _allocate(torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="meta"))
            return _copy(to, args[0], kwargs.get("non_blocking", False))
        if operation in (_aten._local_scalar_dense.default, _aten.equal.default):
            return operation(*(_copy(torch.empty(each.shape, dtype=each.dtype, device=_CPU), each) for each in args))
        return _give(operation, args, kwargs)


def _to_host(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU).copy_(tensor) if is_strict(tensor) else tensor


def _to(tensor, *args, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    if device is None or not is_strict(tensor):
        return _plain.to(tensor, *args, **kwargs) if device is None else _plain.to(tensor, device, dtype)
    return _plain.to(tensor if device.type == "cuda" else _to_host(tensor), dtype or tensor.dtype)


class _DlpackTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def _from_dlpack(memory):
    assert memory.__dlpack_device__() == (2, 0)
    _tables.append(capsule := memory.__dlpack__())
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    view = _DlpackTensor.from_address(get(capsule, b"dltensor"))
    return _tensor_at(view.data, 4 * view.shape[0], torch.empty(view.shape[0], device="meta"), 0)


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _counted(original, *args, **kwargs):
    count_host_wait()
    return original(*args, **kwargs)


def _in_mode(original, *args):
    with _Dispatcher():
        original(*args)


def _follow_futures():
    """As PyTorch documents them: one with `devices` has the stream of wait() follow that of set_result()."""

    def make(original, future, devices=None):
        original(future)
        future.event = strict_device.Event() if devices else None

    def set_result(original, future, result):
        if future.event:
            future.event.record(current_stream())
        original(future, result)

    def wait(original, future):
        result = original(future)
        if future.event:
            current_stream().wait_event(future.event)
        return result

    for name, wrapper in (("__init__", make), ("set_result", set_result), ("wait", wait)):
        _wrap(torch.futures.Future, name, wrapper)


def install():
    os.environ["PACELINE_MODULE_DIR"] = str(strict_device.MODULES)
    for name in ("Event", "Stream", "current_stream", "stream"):
        setattr(torch.cuda, name, getattr(strict_device, name))
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.get_device_capability = lambda _: (7, 5)
    torch.cuda._lazy_init = lambda: None
    torch.from_dlpack = _from_dlpack
    tensor = torch.Tensor
    tensor.device = property(lambda self: GPU if is_strict(self) else _plain.device.__get__(self))
    tensor.is_cuda = property(is_strict)
    tensor.is_cpu = property(lambda self: self.device == _CPU)
    tensor.cpu, tensor.to = _to_host, _to
    tensor.record_stream = lambda *_: None  # No memory is used twice.
    _wrap(tensor, "tolist", lambda original, self: original(_to_host(self.detach())))
    _wrap(tensor, "__reduce_ex__", lambda original, self, protocol: original(_to_host(self), protocol))
    for name in ("finish", "push_pull", "push", "pull", "pull_stored"):
        _wrap(_core.Table, name, _counted)
    _wrap(_core.Worker, "cut", _counted)
    _wrap(threading.Thread, "run", _in_mode)
    _follow_futures()
    _Dispatcher().__enter__()
