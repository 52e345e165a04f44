"""Ends deadlocks between a job and whatever else its ranks wait in: a collective of the script's, or another job.

A rank that waits elsewhere says so in its status. If every worker then waits, nobody can go on. Where steps need not
match, that rank ends the clocks that it lacks, or comes to the sync. Otherwise the job fails, and names the cause.
"""

import linecache
import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from types import FrameType

import torch.distributed

from paceline._errors import Error, log
from paceline._session import AT_CUT, BLOCKED, WAITING, WorkerStatus
from paceline.torch._backend import work
from paceline.torch._member import lone_call_error
from paceline.torch._pusher import Pusher
from paceline.torch._steps import Steps, open_jobs

_POLL_SECONDS = 0.2
_MOST_BUSY_SHARE = 0.25  # Of a core. A collective that moves data takes more.
_SURE_SECONDS = 0.7  # Longer than any worker's status can be out of date.
_SYNC_SECONDS = 2  # By then the ranks that can end clocks instead have done so.
_FAILURE_SECONDS = 5
_MOST_SYNCS = 3  # In one wait.
_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py", "join.py", "zero_redundancy_optimizer.py")
_REMEDY = "give all ranks the same steps, or put the loop under model.join(), or Join([...]) for several models"


@dataclass
class _Wait:
    """Of this rank, outside one job."""

    place: object
    deadlocked_since: float | None = None
    syncs: int = 0


def _is_collective(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if (file.endswith(_COLLECTIVES) and f"{os.sep}distributed{os.sep}" in file) or file == work.__file__:
        return True
    return ".wait()" in linecache.getline(file, frame.f_lineno or 0) and any(
        isinstance(value, torch.distributed.Work) for value in list(frame.f_locals.values())
    )


def _has_all_ranks(steps: Steps) -> bool:
    """Otherwise a collective may wait for ranks outside the job, of which nothing is known."""
    return bool(torch.distributed.is_initialized() and torch.distributed.get_world_size() <= len(steps.member.members))


def _is_stuck(status: WorkerStatus) -> bool:
    return status.activity in (WAITING, AT_CUT) and status.seconds >= _POLL_SECONDS


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_running = False
        self._waits: weakref.WeakKeyDictionary[Steps, _Wait] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        with self._lock:
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="paceline watchdog", daemon=True).start()

    def _run(self) -> None:
        while True:
            began, busy = time.monotonic(), time.process_time()
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self._is_running = bool(open_jobs())
                if not self._is_running:
                    return
            self._poll(time.process_time() - busy < _MOST_BUSY_SHARE * (time.monotonic() - began))

    def _poll(self, is_idle: bool) -> None:
        for steps in open_jobs():
            if len(steps.member.members) < 2 and steps not in self._waits:
                continue
            with steps.member.session.lifetime.background_call() as may_call:
                try:
                    if may_call and not steps.member.has_left:
                        self._watch(steps, is_idle)
                except (Error, KeyboardInterrupt) as error:  # The script gets it in its next call.
                    log.debug("%s", error)

    def _place_of(self, steps: Steps) -> tuple[object, Steps | None]:
        """What tells this wait outside the job from any other, or None; and the job that it is in, if any."""
        if steps.member.shared.waiting.since is not None:
            return None, None
        for other in open_jobs():
            since = other.member.shared.waiting.since
            if since is not None and time.monotonic() - since >= _POLL_SECONDS:
                rank = other.member.session.worker.rank
                is_stuck = any(each.rank == rank and _is_stuck(each) for each in other.member.session.status())
                return (since if is_stuck else None), other
        frame = sys._current_frames().get(steps.thread)
        is_watched = _has_all_ranks(steps) or steps.member.replica.subgroup is not None
        if frame is None or not is_watched or not _is_collective(frame):
            return None, None
        return (id(frame), frame.f_lasti, steps.member.replica.steps, steps.passes), None

    def _watch(self, steps: Steps, is_idle: bool) -> None:
        member, wait = steps.member, self._waits.get(steps)
        self._refuse_wait_in_two_tables(steps)
        place, other = self._place_of(steps)
        place = place if is_idle or other else None
        if wait is None or wait.place != place:
            self._waits.pop(steps, None)
            if place is not None:
                self._waits[steps] = _Wait(place)
            if wait is not None or place is not None:
                member.session.worker.set_blocked(place is not None)
            return
        statuses = member.session.status()
        stuck = [each for each in statuses if _is_stuck(each)]
        if not stuck or len(stuck) + sum(each.activity == BLOCKED for each in statuses) < len(statuses):
            wait.deadlocked_since = None
            return
        wait.deadlocked_since = wait.deadlocked_since or time.monotonic()
        seconds = time.monotonic() - wait.deadlocked_since
        if seconds >= _SURE_SECONDS and member.shared.waiting.lock.acquire(blocking=False):
            try:
                self._resolve(steps, wait, stuck, seconds, other)
            finally:
                member.shared.waiting.lock.release()

    @staticmethod
    def _refuse_wait_in_two_tables(steps: Steps) -> None:
        """A frozen peer also keeps all waiting, but only until the job has dropped it for its silence."""
        member, since = steps.member, steps.member.shared.waiting.since
        limit = member.session.silence_seconds + _SYNC_SECONDS
        if not member.replica.embeddings or since is None or time.monotonic() - since < limit:
            return
        statuses = member.session.status()
        is_stuck = all(_is_stuck(each) and each.seconds > limit for each in statuses)
        if is_stuck and sum(each.activity == WAITING for each in statuses) > 1:
            member.session.refuse(
                "the ranks are out of step: some wait in an embedding's step, and others in backward(); with "
                "embeddings on the shards, all ranks must skip the same steps"
            )

    def _resolve(
        self, steps: Steps, wait: _Wait, stuck: list[WorkerStatus], seconds: float, other: Steps | None
    ) -> None:
        member, engine = steps.member, steps.member.engine
        clocks = [each.clock + 1 for each in stuck if each.activity == WAITING]
        if isinstance(engine, Pusher) and member.shared.table.clock < max(clocks, default=0):
            while member.shared.table.clock < max(clocks):
                engine.end_clock()
            wait.deadlocked_since = time.monotonic() - _SURE_SECONDS
        elif not clocks and steps.may_sync and wait.syncs < _MOST_SYNCS and seconds >= _SYNC_SECONDS:
            member.sync_while_blocked()
            wait.syncs += _MOST_SYNCS if member.others_call else 1
            wait.deadlocked_since = None
        elif seconds >= _FAILURE_SECONDS and (other or _has_all_ranks(steps)):
            cause = self._cause(steps, other, is_sync=not clocks)
            for each in filter(None, (steps, other)):
                each.member.session.refuse(cause)

    @staticmethod
    def _cause(steps: Steps, other: Steps | None, is_sync: bool) -> str:
        rank = steps.member.session.worker.rank
        place = "for another model" if other else "in a collective of the script's"
        if is_sync and steps.member.others_call and not other:
            return f"rank {rank} waits {place}, and {lone_call_error(steps.member.others_call)}"
        return f"the ranks are out of step: rank {rank} waits {place}, while others wait for it here; {_REMEDY}"


watchdog = _Watchdog()
os.register_at_fork(after_in_child=watchdog.__init__)  # type: ignore[misc]
