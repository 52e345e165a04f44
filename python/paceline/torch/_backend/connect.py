"""Links the ranks of a process group, through its store."""

import functools
import json
import secrets
from collections.abc import Mapping
from typing import Any

from paceline import _core
from paceline._errors import Error, InputError, log
from paceline._options import Role, link_settings, near_current_gpu
from paceline._store import gather

_OPTIONS = ("transport", "encryption", "rdma", "advertise", "interface", "silence_seconds", "host_reduce")
_LEAST_JOIN_SECONDS = 5  # A timeout may be meant for collectives alone.


def _role_of(options: object, rank: int, on_one_host: bool, token: str) -> Role:
    if not isinstance(options, Mapping) or not options.keys() <= set(_OPTIONS):
        raise InputError(f"pg_options is {options!r}, but must be a dict with some of {', '.join(_OPTIONS)}")
    given: dict[str, Any] = {**link_settings(), **options}
    given.pop("host_reduce", None)
    interface = given.pop("interface", "")
    address = _core.address_on(interface) if interface else _core.listening_address("", on_one_host)
    return near_current_gpu(Role(rank=rank, job=token, address=address, **given))


def _share(exchange: Any, global_ranks: list[int], text: str, error: Error | None) -> list[str]:
    """Returns every rank's text, or raises the first error on all of them."""
    entries = [json.loads(each) for each in exchange(json.dumps([text, error and str(error)]))]
    if error:
        raise error
    for rank, (_, cause) in zip(global_ranks, entries, strict=True):
        if cause:
            raise Error(f"rank {rank} cannot join the process group: {cause}")
    return [text for text, _ in entries]


def connect(store: Any, rank: int, global_ranks: list[int], seconds: float, options: object) -> _core.Communicator:
    if len(global_ranks) == 1:
        return _core.Communicator.open(_role_of(options, rank, True, ""), global_ranks)
    exchange = functools.partial(gather, store, rank, len(global_ranks), max(seconds, _LEAST_JOIN_SECONDS))
    reduces = not isinstance(options, Mapping) or bool(options.get("host_reduce", True))
    greeting = json.dumps([_core.network_identity(), secrets.token_hex(16), reduces])
    hosts, tokens, wishes = zip(*map(json.loads, exchange(greeting)), strict=True)
    communicator, notice, failure = None, "", None
    try:
        try:
            role = _role_of(options, rank, len(set(hosts)) == 1, tokens[0])
            communicator = _core.Communicator.open(role, global_ranks)
            notice = _core.notice_text(communicator.address, role)
        except Error as error:
            failure = error
        notices = _share(exchange, global_ranks, notice, failure)
        assert communicator is not None
        try:
            communicator.dial(notices, hosts if all(wishes) else [])
        except Error as error:
            failure = error
        _share(exchange, global_ranks, "", failure)
        for line in communicator.accept():
            log.info("%s", line)
    except BaseException:
        if communicator:
            communicator.close()
        raise
    return communicator
