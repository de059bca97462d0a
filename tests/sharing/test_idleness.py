"""The start times of processes, and since when they have been idle."""

import json
import os
import re
import time

import psutil
import pytest

from gpustat_svc.agent.tenants.attribution.idleness import IdlenessTracker
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process
from tests.double import machine as double
from tests.double.machine import GIB, Error
from tests.harness import eventually, run

IDLE, BUSY, UNKNOWN = {"sm_percent": 0}, {"sm_percent": 5}, {}


@pytest.mark.parametrize(
    ("readings", "since"),
    [
        ({100: IDLE, 120: IDLE, 140: IDLE}, 100),
        ({100: IDLE, 101: BUSY}, None),
        ({100: IDLE, 101: BUSY, 102: IDLE}, 102),
        ({100: IDLE, 101: UNKNOWN}, None),
        ({100: IDLE, 101: UNKNOWN, 102: None, 103: IDLE}, 100),
        ({100: IDLE, 120: UNKNOWN, 140: IDLE}, 140),
        ({100: IDLE, 102: IDLE | {"start_time": {"seconds": 101}}}, 102),
    ],
    ids=["idle", "busy", "again", "unknown", "short gap", "long gap", "reused PID"],
)
def test_idleness_counts_only_what_was_seen(readings, since):
    tracker = IdlenessTracker(interval=1)
    for now, fields in readings.items():
        gpu = Gpu(uuid="a", processes=[] if fields is None else [Process(pid=1, **fields)])
        tracker.update([gpu], now)
    (process,) = gpu.processes
    assert (
        process.idle_since_time.seconds if process.HasField("idle_since_time") else None
    ) == since


def test_no_process_is_called_idle_while_the_video_engines_work():
    gpu = Gpu(utilization={"encoder_percent": 40}, processes=[IDLE])
    IdlenessTracker(interval=1).update([gpu], 100)
    assert not gpu.processes[0].HasField("idle_since_time")


def test_a_real_process_has_its_start_time(machine, serve):
    machine.gpus[0].processes.append(double.Process(os.getpid()))
    server = serve(GPUSTAT_HOST_ROOT="/")
    process = eventually(lambda: (p := server.fresh().gpus[0].processes[0]).name and p)
    assert process.start_time.seconds == pytest.approx(psutil.Process().create_time(), abs=2)


def test_show_finds_who_holds_memory_without_using_it(machine, serve):
    shared, other, blind, _free = machine.gpus
    started = int(time.time()) - 3 * 3600
    machine.add_process(shared, "notebook", uid=7, used=9 * GIB, sm_percent=0, started=started)
    machine.add_process(shared, "train", uid=8, sm_percent=90)
    machine.add_process(other, "serve", uid=7, sm_percent=10)
    machine.add_process(blind, "mystery", uid=7)
    machine.break_calls(Error.NOT_SUPPORTED, blind, "ProcessUtilization")
    server = serve("--interval", "0.2")

    def show(*options):
        return run("show", "--server", server.address, *options)

    shown = eventually(lambda: "notebook" in (r := show("--idle-for", "1s")).stdout and r)
    assert re.search(
        r"Age +Idle +Process\n.* 7 +9,216 MiB +0% +3h +\d+s +notebook\n$", shown.stdout
    )
    assert "utilization is unknown: 1." in shown.stderr
    assert "No GPU matches" in show("--idle-for", "1h").stdout
    snapshot = json.loads(show("--user", "7", "--json").stdout)["snapshot"]
    processes = [process for gpu in snapshot["gpus"] for process in gpu["processes"]]
    assert {p["name"]: "idle_since_time" in p for p in processes} == {
        "notebook": True,
        "serve": False,
        "mystery": False,
    }
    assert snapshot["summary"]["gpu_count"] == 3
