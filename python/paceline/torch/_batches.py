"""Batches from `paceline batches`, over Arrow Flight."""

import json
import os
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch

from paceline import _core
from paceline._errors import Error, InputError, log
from paceline._launchers import SERVICE_SECRET, rank_and_size
from paceline.torch._job import Job

_STREAM_SECONDS = 30  # A stream is then opened anew, which is also how a frozen service is found.
_RETRY_SECONDS = 0.1
_ENDLESS = 2**53


class Batches(torch.utils.data.IterableDataset[tuple[torch.Tensor, torch.Tensor]]):
    """This worker's batches from the service at `address`, as normalised inputs and labels. Each loop is an epoch.

    With `job`, the batches follow its workers and its progress: an epoch ends when `job.samples` reaches the next
    multiple of `samples`. Without, every rank has the same number of batches, and `set_epoch()` says where it is.
    `set` is train, validation or test; the last two are divided among the workers, and go once and in order. A service
    that is gone is awaited for `wait_seconds`.
    """

    def __init__(
        self, address: str, batch_size: int, *, set: str = "train", job: Job | None = None, wait_seconds: float = 300
    ) -> None:
        scheme, _, place = address.partition("://")
        if scheme not in ("grpc", "grpc+tls") or _core.split_address(place)[1] == 0:
            raise InputError(f"the address is {address!r}, but must be grpc://HOST:PORT")
        self._address, self._location = address, f"grpc+tls://{place}"
        self._batch_size, self._set, self._job, self._wait_seconds = batch_size, set, job, wait_seconds
        self._root, self._authorization = _core.batch_credentials(os.environ.get(SERVICE_SECRET))
        self._epoch = 0
        self._description: dict[str, Any] = {}
        list(self._stream(0, 1, 0, 0))
        self.samples: int = self._description["samples"]
        self.classes: list[str] = self._description["classes"]
        self._factors, self._shifts = (
            torch.tensor(self._description[key], device="cpu") for key in ("factors", "shifts")
        )
        *size, channels = self._description["shape"]
        self.shape: tuple[int, ...] = (channels, *size)

    def follow(self, job: Job) -> None:
        """Sets `job`, for a model whose size had to come from these batches."""
        self._job = job

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise InputError(f"the epoch is {epoch}, but must not be negative")
        self._epoch = epoch

    def __len__(self) -> int:
        """Of a whole epoch, if all workers take as many."""
        place, workers = self._share()
        if self._set != "train":
            return -(-((place + 1) * self.samples // workers - place * self.samples // workers) // self._batch_size)
        return -(-self.samples // (workers * self._batch_size))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if torch.utils.data.get_worker_info() is not None:
            raise InputError("the service gathers batches ahead already; give the DataLoader num_workers=0")
        if self._set == "train" and self._job is not None:
            return map(self._tensors_of, self._following(self._job))
        drawn = self._epoch * len(self) * self._batch_size if self._set == "train" else 0
        self._epoch += 1
        return map(self._tensors_of, self._stream(*self._share(), drawn, len(self)))

    def _share(self) -> tuple[int, int]:
        return rank_and_size() if self._job is None else (self._job.place, self._job.workers)

    def _following(self, job: Job) -> Iterator[Any]:
        end = (job.samples // self.samples + 1) * self.samples
        share, stream = None, iter(())
        for _ in range(-(-self.samples // self._batch_size)):  # A loop that trains nothing ends too.
            if job.samples >= end:
                return
            if share != (share := self._share()):
                stream = self._stream(*share, job.samples // share[1], _ENDLESS)
            yield next(stream)

    def _tensors_of(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.tensor(batch["values"].values.to_numpy(), dtype=torch.float32, device="cpu")
        inputs = values.view(-1, *self._description["shape"]) * self._factors - self._shifts
        return inputs.movedim(-1, 1).contiguous(), torch.tensor(batch["label"].to_numpy(), device="cpu")

    def _stream(self, place: int, workers: int, drawn: int, count: int) -> Generator[Any, None, None]:
        """It goes on where it was, however often the service is lost."""
        from pyarrow import ArrowInvalid, flight

        ticket = {"set": self._set, "place": place, "workers": workers, "batch": self._batch_size}
        lost_at = None
        while True:
            try:
                for batch in self._attempt(ticket | {"drawn": drawn, "batches": count}):
                    lost_at, drawn, count = None, drawn + self._batch_size, count - 1
                    yield batch
                return
            except ArrowInvalid as error:
                raise InputError(f"{self._address} says: {str(error).partition('. gRPC client')[0]}") from None
            except (flight.FlightError, OSError) as error:
                if "certificate" in str(error).lower():
                    raise InputError(
                        f"the secret of the batch service at {self._address} is not this process's"
                    ) from None
                if lost_at is None and not isinstance(error, flight.FlightTimedOutError):
                    log.warning("the batch service at %s does not answer; waiting for it", self._address)
                lost_at = lost_at or time.monotonic()
                if time.monotonic() - lost_at > self._wait_seconds:
                    cause = f"the batch service at {self._address} has not answered for {self._wait_seconds:g} s"
                    raise Error(f"{cause}; see that `paceline batches` runs there") from error
                time.sleep(_RETRY_SECONDS)

    def _attempt(self, ticket: dict[str, Any]) -> Iterator[Any]:
        from pyarrow import flight

        call = flight.FlightCallOptions(_STREAM_SECONDS, headers=[(b"authorization", self._authorization.encode())])
        settings = {"override_hostname": _core.certified_name, "generic_options": [("grpc.enable_http_proxy", 0)]}
        with flight.connect(self._location, tls_root_certs=self._root.encode(), **settings) as client:
            reader = client.do_get(flight.Ticket(json.dumps(ticket)), call)
            try:
                description = json.loads(reader.schema.metadata[b"paceline"])
                if description != (self._description or description):
                    raise InputError(f"the data at {self._address} has changed since this script started")
                self._description = description
                yield from (chunk.data for chunk in reader)
            finally:
                reader.cancel()
