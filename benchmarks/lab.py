"""Measures `show` and `web` over many nodes."""

import json
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.agents import address_of
from benchmarks.figures import Figure, compare
from benchmarks.rig import Rig, cpu_seconds, memory_mib
from tests.harness import environment, eventually, fetch, free_port
from tests.launcher import COMMAND

PAGE_COUNT, PAGE_SECONDS = 50, 20


def show(rig: Rig) -> Iterator[Figure]:
    port, _log = _start_agents(rig, 50)
    many, one = (partial(_show_seconds, _servers(port, count), 8 * count) for count in (50, 1))
    yield compare("`show` over 50 nodes, over one", many, one, at_most=2, rounds=15)
    frozen = rig.serve(rig.machine())
    frozen.process.send_signal(signal.SIGSTOP)
    rig.callback(frozen.process.send_signal, signal.SIGCONT)
    with_frozen = f"{_servers(port, 50)},{frozen.address}"
    delay = max(_show_seconds(with_frozen, 400) - many() for _ in range(5))
    yield Figure("The delay that a frozen node adds", delay, " s", 2, detail="the worst of 5")


def web(rig: Rig) -> Iterator[Figure]:
    port, _log = _start_agents(rig, 200)
    large, small = (_start_web(rig, port, count) for count in (200, 20))
    name = "CPU of `web` with one open page for 200 nodes, over 20"
    yield compare(name, partial(_web_cpu, *large), partial(_web_cpu, *small), at_most=12)
    yield Figure("Its memory (PSS) for 200 nodes", memory_mib(large[0]), " MiB", 150)


def pages(rig: Rig) -> Iterator[Figure]:
    port, log = _start_agents(rig, 20)
    pid, url = _start_web(rig, port, 20)
    eventually(lambda: log.read_text().count("WatchEvents") == 20)
    calls_before, cpu_before = log.read_text().count("\n"), cpu_seconds(pid)
    with ThreadPoolExecutor(PAGE_COUNT) as pool:
        list(pool.map(_poll, [url] * PAGE_COUNT, [PAGE_SECONDS] * PAGE_COUNT))
    share = (cpu_seconds(pid) - cpu_before) / PAGE_SECONDS
    extra = log.read_text().count("\n") - calls_before
    detail = f"20 nodes; `web` then takes {share:.0%} of a core"
    yield Figure(
        f"Calls to the agents that {PAGE_COUNT} open pages add", extra, "", 0, detail=detail
    )


def _start_agents(rig: Rig, count: int) -> tuple[int, Path]:
    _pid, port = rig.serve_module("benchmarks.lab_agents", str(count), str(log := rig.new_path()))
    return port, log


def _servers(port: int, count: int) -> str:
    return ",".join(f"{address_of(number)}:{port}" for number in range(count))


def _show_seconds(servers: str, gpu_count: int) -> float:
    began = time.perf_counter()
    output = subprocess.check_output([COMMAND, "show", "--server", servers], env=environment())
    assert output.count(b"H100") == gpu_count
    return time.perf_counter() - began


def _start_web(rig: Rig, port: int, count: int) -> tuple[int, str]:
    """Return the PID and the state's URL of `web`, once it has every node's GPUs."""
    listen = f"127.0.0.1:{free_port()}"
    process = rig.spawn(COMMAND, "web", "--server", _servers(port, count), "--listen", listen)
    url = f"http://{listen}/state"

    def is_complete() -> bool:
        try:
            return all(node["gpus"] for node in json.loads(fetch(url)[1])["state"]["nodes"])
        except OSError:
            return False

    eventually(is_complete)
    return process.pid, url


def _poll(url: str, seconds: int) -> None:
    """Ask for the state once a second, as an open page does."""
    for _ in range(seconds):
        assert fetch(f"{url}?after={time.monotonic() - 1}")[0] == 200
        time.sleep(1)


def _web_cpu(pid: int, url: str) -> float:
    """Return the CPU seconds that `web` uses in each second."""
    began, before = time.monotonic(), cpu_seconds(pid)
    _poll(url, 5)
    return (cpu_seconds(pid) - before) / (time.monotonic() - began)
