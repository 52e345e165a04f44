"""This process as a Kubernetes pod: what the others ask it, and what it does when it is told to terminate."""

import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from paceline import _core
from paceline._errors import Error, log
from paceline._options import Role


class Member(Protocol):
    def client_if_it_can_save(self) -> Role | None: ...


_members: weakref.WeakSet[Member] = weakref.WeakSet()


@functools.cache
def own_pod() -> _core.Pod:
    """A container's first process would ignore SIGTERM, so this also handles that, unless the script does."""
    pod = _core.Pod.open()
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _termination_handler(pod))
    return pod


def follow(member: Member) -> None:
    _members.add(member)


def _termination_handler(pod: _core.Pod) -> Callable[[int, object], None]:
    process, is_terminating = os.getpid(), False

    def handle(number: int, _: object) -> None:
        nonlocal is_terminating
        if os.getpid() != process:  # A forked child.
            signal.signal(number, signal.SIG_DFL)
            return signal.raise_signal(number)
        if is_terminating:
            return None
        is_terminating = True
        clients = [client for member in _members if (client := member.client_if_it_can_save())]
        if not [client for client in clients if _has_asked_to_save(pod, client)]:
            raise SystemExit(128 + number)
        return None

    return handle


def _has_asked_to_save(pod: _core.Pod, client: Role) -> bool:
    host = _core.Host()  # The job's own may be in a wait.
    if pod.can_hand_over(host, client):
        log.warning("this pod is terminating, and the job goes on without it")
        return False
    try:
        host.ask_to_stop(client)
    except Error:
        return False
    log.warning("this pod is terminating, so every worker is asked to save and stop")
    return True
