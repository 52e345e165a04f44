"""A process's part in one job, from finding the others to its end."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from paceline import _core, _pod
from paceline._errors import Error, InputError, log
from paceline._launchers import Place, find_place
from paceline._lifetime import Lifetime
from paceline._options import LATE, Options, Role, link_settings, near_current_gpu

_MOST_SHARDS = 1024
_REFUSAL_SECONDS = 5  # How long a rank that a coordinator elsewhere has refused tries to tell the other ranks.
_CLOSING_POLL_SECONDS = 1
BETWEEN_STEPS, COMPUTING, WAITING, AT_CUT, BLOCKED = range(5)  # The runtime's enum Activity.


class WorkerStatus(NamedTuple):
    """What a worker last told the coordinator, which it does twice a second."""

    rank: int
    activity: int
    seconds: float  # Since it last made progress.
    clock: int  # Of its first table.


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _as_client(role: Role) -> Role:
    """A question to the coordinator needs no event log."""
    return replace(role, out="", trace=False)


def _share_refusal(place: Place, refusal: str) -> None:
    """Raises on every rank if the coordinator has refused one. It cannot say so itself: that could be a stranger."""
    for rank, cause in enumerate(place.gather(refusal) if place.gather else ()):
        if cause:
            raise InputError(f"rank {rank} cannot join: {cause}")


class Session:
    """Once nothing refers to it, it leaves its job in the background, without calling `before_leaving`."""

    def __init__(self, options: Options, subgroup: Any = None) -> None:
        """With a `subgroup` of torch.distributed, the job has only its ranks."""
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise InputError(f"there is no option '{unknown[0]}'; docs/reference/pytorch.md lists the options")
        given: dict[str, Any] = {
            "coordinator": os.environ.get("PACELINE_COORDINATOR", ""),
            **link_settings(),
            "out": os.environ.get("PACELINE_OUT", ""),
            "trace": os.environ.get("PACELINE_TRACE", "") not in ("", "0"),
            **options,
        }
        if isinstance(given["out"], (str, os.PathLike)) and given["out"]:
            given["out"] = str(Path(given["out"]).absolute())  # The script may change its folder.
        elif given["trace"] is True and not given["out"]:
            raise InputError("a trace needs a folder; give `out`, or set PACELINE_OUT")
        if subgroup is not None and given["coordinator"]:
            raise InputError(
                "a job over a `group` starts its own coordinator; leave out `coordinator` and its variable"
            )
        if subgroup is not None and given["out"]:
            given["out"] += f"/group-{sys.modules['torch.distributed'].get_global_rank(subgroup, 0)}"
        interface = given.pop("interface", "")
        role = near_current_gpu(Role(**given))
        _core.check_role(role)
        if interface and not role.address:
            role = replace(role, address=_core.address_on(interface))

        self.before_leaving: Callable[[bool], None] = lambda at_exit: None
        self.lifetime = Lifetime(self)
        self._host = self.lifetime.host
        self._records = bool(role.out)
        self._can_save = False
        with self.lifetime.halting_on_error():
            if role.coordinator:
                role = self._connect(role, options.get("rank"))
            elif "rank" in options:
                raise InputError("a rank can be given only with a coordinator; otherwise the launcher gives it")
            else:
                place = find_place(role.join_seconds, subgroup)
                role = self._colocate(role, place, options.get("shards"), interface != "")
            self.worker = self._host.join(role)
        self.silence_seconds = role.silence_seconds
        self.is_late = role.rank == LATE
        self._first_client = replace(_as_client(role), join_seconds=0)
        self.lifetime.begin(self.worker)

    @property
    def coordinator(self) -> str:
        return self._host.new_coordinator() or self._first_client.coordinator

    @property
    def _client(self) -> Role:
        return replace(self._first_client, coordinator=self.coordinator)

    def _connect(self, role: Role, rank: int | None) -> Role:
        try:
            job, has_started, workers = self._host.status(_as_client(role))
        except InputError as refusal:
            with contextlib.suppress(RuntimeError):  # The other ranks do not come if they are newcomers.
                if rank is None and (place := find_place(_REFUSAL_SECONDS)):
                    _share_refusal(place, str(refusal))
            raise
        if has_started:
            return replace(role, job=job, rank=LATE)
        if rank is None:
            if (place := find_place(role.join_seconds)) is None:
                raise InputError(f"the job at {role.coordinator} waits for its first workers; give this one a rank")
            if place.size == workers:
                _share_refusal(place, "")
            rank = place.rank
        return replace(role, job=job, rank=rank)

    def _colocate(self, role: Role, place: Place | None, shards: int | None, on_interface: bool) -> Role:
        if place is None:
            log.warning("paceline found no process group and no launcher, so this script trains as one worker")
        if place is None or place.size == 1:
            place = Place(0, 1, lambda text: [text])
        role = replace(role, rank=place.rank, workers=place.size, job=role.job or place.key)
        role = replace(role, shards=min(place.size, _MOST_SHARDS if shards is None else shards))
        # Without an interface, an address is rank 0's, and each role listens on its route to that.
        named, role = role.address, role if on_interface else replace(role, address="")
        has_port = bool(named) and _core.split_address(named)[1] != 0

        if place.gather and len(counts := set(place.gather(str(role.shards)))) > 1:
            raise InputError(f"the ranks ask for {' and '.join(sorted(counts))} shards; give all the same `shards`")
        if place.is_pod:
            return self._join_pods(role, named)
        on_one_host = len(set(place.gather(_core.network_identity()))) == 1 if place.gather else place.on_one_host
        notice = ""
        if place.rank == 0:
            wanted = _core.listening_address(named, on_one_host)
            listening = self._host.start_coordinator(replace(role, coordinator=wanted))
            notice = _core.notice_text(listening, role)
            if not place.gather and not has_port:
                self._host.post_notice(listening, role)
        if place.gather:
            notice = place.gather(notice)[0]
        client = _as_client(role)
        found = named if has_port and not notice else self._host.find_coordinator(client, notice)
        client = replace(client, coordinator=found)
        if place.gather:
            refusal = ""
            try:
                self._host.status(client)
            except InputError as error:
                refusal = str(error)
            _share_refusal(place, refusal)
        role = replace(role, coordinator=self._host.find_route(client))
        if place.rank == 0:
            log.info("further workers can join with PACELINE_COORDINATOR=%s", role.coordinator)
        if place.rank < role.shards:
            self._host.start_shard(role)
        return role

    def _join_pods(self, role: Role, address: str) -> Role:
        pod, has_shard = _pod.own_pod(), role.rank < role.shards
        _pod.follow(self)
        found, has_started = pod.find_job(self._host, _as_client(role))
        if has_started:
            log.info("pod %d joins the running job at %s", role.rank, found)
            role = replace(role, coordinator=found, rank=LATE)
        else:
            if not found:
                wanted = replace(role, coordinator=_core.listening_address(address, False))
                listening = self._host.start_coordinator(wanted)
                pod.announce(self._host, replace(role, coordinator=listening))
                found = self._host.find_coordinator(_as_client(role), _core.notice_text(listening, role))
            role = replace(role, coordinator=self._host.find_route(replace(_as_client(role), coordinator=found)))
        pod.announce(self._host, role)
        if has_shard:
            self._host.start_shard(role)
        return role

    def asked_to_stop(self) -> bool:
        self._can_save = True
        return not self.lifetime.has_left and self.worker.asked_to_stop()

    def client_if_it_can_save(self) -> Role | None:
        """Only a script that looks at asked_to_stop() would."""
        return self._client if self._can_save and not self.lifetime.has_left else None

    def has_lost_rank_0(self) -> bool:
        return self.worker.lost() > 0 and 0 not in self.worker.members()

    def doubt_about_missing(self, path: str | os.PathLike[str]) -> str:
        """An error's text, if a checkpoint that this rank does not find may lie where only rank 0 could see it."""
        cause = f"cannot resume from {os.fspath(path)}: rank 0 is lost, and rank {self.worker.rank} finds no such file"
        return f"{cause}; start the job again" if self.has_lost_rank_0() else ""

    def record(self, name: str, value: SupportsFloat | str, samples: int) -> None:
        """With no report to come it does nothing, and so does not wait for a value on a GPU."""
        if not self._records or self.lifetime.has_left:
            return
        if isinstance(value, str):
            self.worker.record_text(_encodable(name), _encodable(value))
        elif samples < 0:
            raise InputError(f"samples is {samples}, but must be at least 0")
        else:
            self.worker.record_value(_encodable(name), float(getattr(value, "detach", lambda: value)()), samples)

    def mark(self, text: str) -> None:
        if self._records and not self.lifetime.has_left:
            self.worker.mark(_encodable(text))

    def status(self) -> list[WorkerStatus]:
        """Of the workers that have not left; none once this one has. Any thread may call it, at any time.

        It raises Error if the coordinator does not answer.
        """
        if self.lifetime.has_left:
            return []
        with self.lifetime.background_call() as may_call:
            # On a host of its own, so that Ctrl-C in this wait does not halt the job.
            return [WorkerStatus(*each) for each in _core.Host().progress(self._client)] if may_call else []

    def refuse(self, cause: str) -> None:
        """Fails the job, so that every worker's call raises InputError. Any thread may call it, at any time."""
        with self.lifetime.background_call() as may_call, contextlib.suppress(Error):
            if may_call:
                self.worker.refuse(cause)

    def leave(self) -> None:
        self.lifetime.leave()

    def close(self) -> None:
        """The others may need this process's shard, so it waits for them, unless they all wait elsewhere."""
        if self.lifetime.is_closing:
            return None
        self.leave()
        polls = 0
        with self.lifetime.halting_on_error():
            while self.lifetime.is_open and not self._host.servers_end_within(_CLOSING_POLL_SECONDS):
                polls = polls + 1 if self._are_others_blocked() else 0
                if polls == 2:  # A status may be out of date once.
                    return self.lifetime.close_in_background()
        return self.lifetime.close()

    def _are_others_blocked(self) -> bool:
        try:
            return {WorkerStatus(*each).activity for each in _core.Host().progress(self._client)} == {BLOCKED}
        except Error:  # The job has just ended.
            return False

    def close_in_background(self) -> None:
        """Leaves now. The shard serves on, and is freed when the others have left."""
        self.leave()
        self.lifetime.close_in_background()
