"""Runs every benchmark, or those named, and prints a Markdown table."""

import os
import platform
import sys
from importlib.metadata import version

from benchmarks import (
    cdi,
    controller,
    driver,
    events,
    extender,
    faults,
    footprint,
    lab,
    leases,
    load,
    peers,
    slow_calls,
    state,
    usage,
)
from benchmarks.rig import Rig

BENCHMARKS = {
    "calls": load.cached_calls,
    "streams": load.streamed_messages,
    "sharing": load.shared_reads,
    "churn": load.churn,
    "scrape": peers.cached_against_scrape,
    "driver": driver.calls,
    "slow": slow_calls.slow_calls,
    "placement": leases.placement,
    "idle": footprint.idle,
    "start": footprint.start,
    "scale": footprint.scale,
    "growth": footprint.growth,
    "hang": faults.hang,
    "recovery": faults.recovery,
    "xid": faults.xid,
    "stop": faults.stop,
    "writes": state.idle_writes,
    "store": state.memory,
    "pages": state.pages,
    "cordon": state.cordon,
    "followers": events.followers,
    "usage": usage.year,
    "cdi": cdi.specs,
    "handover": leases.handover,
    "leases": leases.many_leases,
    "linger": leases.lingering_leases,
    "waiters": leases.many_waiters,
    "replicas": leases.many_replicas,
    "show": lab.show,
    "web": lab.web,
    "viewers": lab.pages,
    "filter": extender.filtering,
    "controller": controller.controller,
}


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"Unknown benchmark {unknown[0]}. Choose from: {', '.join(BENCHMARKS)}.")
    packages = ", ".join(f"{p} {version(p)}" for p in ("grpcio", "nvitop-exporter"))
    machine = f"{os.cpu_count()} {platform.machine()} cores"
    print(f"{machine}, Python {platform.python_version()}, {packages}")
    print("\n| Measure | Result | Target | Met | Detail |\n|---|---|---|---|---|")
    for name in names or BENCHMARKS:
        with Rig() as rig:
            for figure in BENCHMARKS[name](rig):
                print(figure, flush=True)


main(sys.argv[1:])
