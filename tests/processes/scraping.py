"""Reads a job's page for Prometheus."""

import contextlib
import urllib.request

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def page_at(url):
    """Empty while nothing answers."""
    with contextlib.suppress(OSError), DIRECT.open(f"http://{url}", timeout=10) as answer:
        return answer.read().decode()
    return ""


def metrics_at(address):
    lines = [line.rsplit(" ", 1) for line in page_at(f"{address}/metrics").splitlines() if line[0] != "#"]
    return {name.removeprefix("paceline_"): float(value) for name, value in lines}
