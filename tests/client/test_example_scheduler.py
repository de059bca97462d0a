"""The example of a scheduler, run as a program."""

import json
import runpy
import stat
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from gpustat_client import Client, Fleet, NoRoomError
from gpustat_svc.testing import SimulatedServer
from tests.harness import TIMEOUT_SECONDS, environment, eventually

EXAMPLE = Path(__file__).parents[2] / "clients/python/examples/scheduler.py"


@contextmanager
def scheduler(path, address, *jobs):
    """Start the scheduler, and yield its process and the line that it prints for each job."""
    command = [sys.executable, EXAMPLE, path, address, *jobs]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        try:
            yield process, [process.stdout.readline().strip() for _ in jobs]
        finally:
            process.kill()


def test_the_example_places_jobs_on_healthy_nodes_until_they_are_full():
    result = subprocess.run(
        [sys.executable, EXAMPLE],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT_SECONDS,
    )
    assert result.stderr.startswith("sweep is not placed. node")
    assert result.stderr.count("There is no room for 51,200 MiB") == 2
    assert result.stdout == "train -> node1\nevaluate -> node3\nsweep -> None\n"


def test_the_example_keeps_its_reservations_through_its_own_restart(tmp_path):
    path, placed = tmp_path / "jobs.json", ["train -> a", "evaluate -> a"]
    with SimulatedServer(2, hostname="a") as server, Client(server.address) as competitor:

        def leases():
            """Return the holder of each lease, and whether it lingers."""
            tenants = (
                t for gpu in competitor.snapshot(max_age=0).gpus for t in gpu.sharing.tenants
            )
            return {tenant.lease_holder: tenant.HasField("linger_end_time") for tenant in tenants}

        with scheduler(path, server.address, "train", "evaluate") as (process, lines):
            assert lines == placed
            process.kill()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        eventually(lambda: leases() == {"train": True, "evaluate": True})
        with pytest.raises(NoRoomError):
            competitor.acquire("50GiB", wait=False)

        with scheduler(path, server.address, "train", "evaluate", "sweep") as (process, lines):
            assert lines == [*placed, "sweep -> None"]
            assert leases() == {"train": False, "evaluate": False}
            process.communicate("\n", timeout=TIMEOUT_SECONDS)
            assert process.returncode == 0
        eventually(lambda: not leases())
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("jobs.json", "{}")]


def test_two_deployments_that_overlap_keep_each_others_tokens(tmp_path, monkeypatch, caplog):
    path, deploy = tmp_path / "jobs.json", runpy.run_path(str(EXAMPLE))["JobScheduler"]
    with SimulatedServer(1) as server, Fleet([server.address]) as fleet:
        eventually(lambda: fleet.nodes[0].snapshot)
        with closing(deploy(fleet, path)) as old:
            old.place("train", "1GiB")
            with closing(deploy(fleet, path)) as new:
                new.place("evaluate", "1GiB")
                eventually(lambda: old.reclaim() or not old.jobs)
                old.finish("train"), old.place("train", "1GiB"), old.place("sweep", "1GiB")
                new.reclaim()
                assert (list(old.jobs), list(new.jobs)) == (["sweep"], ["train", "evaluate"])
        assert list(json.loads(path.read_text())) == ["train", "evaluate", "sweep"]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with closing(deploy(fleet, path)) as third:
            assert (len(third.jobs), third.place("late", "1GiB")) == (3, None)
        assert "CUDA_VISIBLE_DEVICES" in caplog.records[-1].getMessage()
