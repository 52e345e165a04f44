"""Paceline's servers, for workers that are started elsewhere, and its reports."""

import argparse
import logging
import os
import signal
import sys
from dataclasses import replace
from importlib.metadata import version

from paceline import _core
from paceline._errors import Error, InputError
from paceline._options import Role


def serve(host: _core.Host, arguments: argparse.Namespace) -> None:
    settings = ["workers", "min_workers", "shards", "job", "transport", "join_seconds", "wait_seconds", "out", "trace"]
    settings += ["replicas", "encryption", "advertise", "metrics"]
    role = Role(**{name: getattr(arguments, name) for name in settings})
    local_shards = role.shards if arguments.local_shards is None else arguments.local_shards
    if (arguments.shard is None) != (arguments.coordinator is None):
        raise InputError("--shard and --coordinator need each other")
    if role.trace and not role.out:
        raise InputError("--trace needs --out")
    if not 0 <= local_shards <= role.shards:
        raise InputError(f"--local-shards is {local_shards}, but the job has {role.shards} shards")
    if arguments.shard is not None:
        role = replace(role, coordinator=arguments.coordinator, address=arguments.address)
        host.start_shard(replace(role, rank=arguments.shard))
    else:
        role = replace(role, coordinator=arguments.address, address=arguments.address)
        listening = host.start_coordinator(role)
        print(f"the coordinator listens on {listening}", flush=True)
        role = replace(role, coordinator=listening, address=_core.address_beside(listening, role))
        for rank in range(local_shards):
            host.start_shard(replace(role, rank=rank))
    host.wait_for_servers()
    print("the last worker has left")


def status(host: _core.Host, arguments: argparse.Namespace) -> None:
    print("\n".join(host.status_table(arguments.run_or_address)))


def report(_: _core.Host, arguments: argparse.Namespace) -> None:
    print("\n".join(_core.make_report(arguments.runs, arguments.out, arguments.trace)))


def parser() -> argparse.ArgumentParser:
    command = argparse.ArgumentParser("python -m paceline", description=__doc__)
    command.add_argument("--version", action="version", version=f"paceline {version('paceline')}")
    commands = command.add_subparsers(required=True, metavar="COMMAND")

    example = "example: python -m paceline serve --workers 4 --shards 2 --address node1:7100"
    serving = commands.add_parser("serve", help="run a coordinator and shards", epilog=example)
    serving.set_defaults(run=serve)
    add = serving.add_argument
    add("--workers", type=int, default=1, help="how many workers the job starts with")
    add("--min-workers", type=int, default=1, help="fail when an eviction leaves fewer")
    add("--shards", type=int, default=1, help="how many shards the job has")
    add("--local-shards", type=int, help="how many of them, from 0, run here; by default all")
    add(
        "--replicas",
        type=int,
        default=0,
        help="copies of each partition; by default 2 if several processes have shards",
    )
    add("--address", default="", metavar="HOST[:PORT]", help="where to listen; by default a free port of loopback")
    add("--job", default="", metavar="NAME", help="the name that every shard must give")
    add("--transport", default="auto", choices=_core.transports)
    add("--encryption", default="auto", choices=("auto", "on", "off"), help="with auto, for TCP between hosts")
    advertised = os.environ.get("PACELINE_ADVERTISE", "")
    add("--advertise", default=advertised, metavar="HOST[:PORT]", help="how the others reach this process")
    add("--metrics", default="", metavar="HOST:PORT", help="where to serve a page for Prometheus")
    add("--join-seconds", type=float, default=Role.join_seconds, help="how long to wait for all roles")
    add("--wait-seconds", type=float, default=Role.wait_seconds, help="when to evict a stuck worker")
    add("--out", default="", metavar="DIR", help="the workers' run folder, for event logs and the report")
    add("--trace", action="store_true", help="also write trace.json there")
    add("--shard", type=int, help="run only this shard, for a coordinator elsewhere")
    add("--coordinator", metavar="HOST:PORT", help="where that is")

    example = "example: python -m paceline status runs/first"
    showing = commands.add_parser("status", help="show a running job's members, clocks and waits", epilog=example)
    showing.set_defaults(run=status)
    showing.add_argument("run_or_address", metavar="RUN", help="the job's run folder, or its coordinator's HOST:PORT")

    example = "example: python -m paceline report runs/bsp runs/ssp --out both.html"
    reporting = commands.add_parser("report", help="make a run's report again, or compare runs", epilog=example)
    reporting.set_defaults(run=report)
    add = reporting.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder; it may still be going")
    add("--out", default="", metavar="FILE", help="by default RUN/report.html, or comparison.html for several")
    add("--trace", action="store_true", help="also write RUN/trace.json")
    return command


def main() -> int:
    arguments = parser().parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    host = _core.Host()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        arguments.run(host, arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    finally:
        host.halt("the servers were stopped", False)
    return 0


if __name__ == "__main__":
    sys.exit(main())
