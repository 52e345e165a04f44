"""Lets .grad be a view of the table, where a script cannot tell that from a tensor of its own."""

import torch

from paceline._errors import InputError
from paceline.torch._sharded import from_local, local
from paceline.torch._shared import Shared


def _users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


class GradientViews:
    """During a round .grad is a view of what leaves, and afterwards of the mean. That saves DDP's second copy.

    A script may keep an old mean, which the next round would overwrite. It is then put back, and .grad gets a copy.
    """

    def __init__(self, shared: Shared, gives_views: bool) -> None:
        self._shared, self._gives_views = shared, gives_views
        self._storages = [view.untyped_storage() for view in shared.incoming]
        self._storage_addresses = [storage.data_ptr() for storage in self._storages]
        self._own_users = [_users(storage) for storage in self._storages]
        self._mean_addresses = [view.data_ptr() for view in shared.incoming]
        self._own_addresses = [view.data_ptr() for view in shared.outgoing]
        self._strides = [view.stride() for view in shared.incoming]
        self._kept: dict[int, torch.Tensor] = {}

    def protect(self, with_gradients: bool) -> None:
        """Before the table is overwritten. A round gives .grad new values anyway."""
        for at, storage in enumerate(self._storages):
            if storage.data_ptr() != self._storage_addresses[at]:  # As share_memory() moves a .grad, and ours with it.
                self._storages[at] = self._shared.renew_incoming(at).untyped_storage()
            elif _users(storage) > self._own_users[at] and at not in self._kept:
                gradient = self._shared.parameters[at].grad
                if with_gradients or gradient is None or not self._is_mean(at, gradient):
                    self._kept[at] = self._shared.incoming[at].clone()

    def restore(self) -> None:
        while self._kept:
            at, values = self._kept.popitem()
            self._shared.incoming[at].data.copy_(values)

    def _is_mean(self, at: int, gradient: torch.Tensor) -> bool:
        return bool(gradient.layout == torch.strided and local(gradient).data_ptr() == self._mean_addresses[at])

    def _takes_view(self, at: int, parameter: torch.Tensor) -> bool:
        has_type = parameter.dtype == self._shared.incoming[at].dtype
        return self._gives_views and bool(has_type and parameter.stride() == self._strides[at])

    def stage(self, at: int, gradient: torch.Tensor, is_from_autograd: bool) -> None:
        """Copies a gradient into the table. A tensor that the script may know stays .grad, as under DDP."""
        address, outgoing = gradient.data_ptr(), self._shared.outgoing[at]
        if address == self._own_addresses[at]:
            return
        if outgoing.dtype not in (torch.float32, gradient.dtype):
            raise InputError(
                f"'{self._shared.names[at]}' was {outgoing.dtype} at prepare(), which would round its gradient of "
                f"{gradient.dtype}; make that change before prepare(), or call prepare() again after it"
            )
        outgoing.copy_(gradient.detach() if gradient.requires_grad else gradient)
        parameter = self._shared.parameters[at]
        is_new = is_from_autograd and gradient._version == 0 and not gradient.requires_grad
        if address == self._mean_addresses[at] or (is_new and self._takes_view(at, parameter)):
            parameter.grad = outgoing

    def give_mean(self, at: int) -> None:
        parameter, mean = self._shared.parameters[at], self._shared.incoming[at]
        gradient = None if parameter.grad is None else local(parameter.grad)
        if gradient is not None and gradient.data_ptr() != self._own_addresses[at]:
            gradient.data.copy_(mean)
        elif at in self._kept or not self._takes_view(at, parameter):
            parameter.grad = from_local(torch.empty_like(local(parameter)).copy_(mean), parameter)
        else:
            parameter.grad = mean.data

    def detach(self) -> None:
        """Gives each .grad memory of its own."""
        for at, parameter in enumerate(self._shared.parameters):
            gradient = parameter.grad
            is_dense = gradient is not None and gradient.layout == torch.strided
            if (
                is_dense
                and self._gives_views
                and gradient.data_ptr() in (self._mean_addresses[at], self._own_addresses[at])
            ):
                parameter.grad = gradient.clone()
