"""`SimulatedServer`, `to_rows`, and the example of a scheduler."""

import subprocess
import sys
from datetime import timezone
from pathlib import Path

import psutil
import pytest

from gpustat_client import Client, UnavailableError, to_rows
from gpustat_svc.testing import SimulatedServer
from tests.harness import TIMEOUT_SECONDS, codes, environment, eventually, is_alive

EXAMPLE = Path(__file__).parents[2] / "clients/python/examples/scheduler.py"


def test_a_test_can_raise_an_xid_and_lose_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with SimulatedServer(11, hostname="a") as server, Client(server.address) as client:
        assert client.find_fit(gpu_count=11).fits
        server.raise_xid(0, 13)
        server.raise_xid(1, 79)
        server.lose_gpu(2)
        snapshot = client.snapshot()
        assert [codes(gpu) for gpu in snapshot.gpus[:4]] == [[], ["XID_79"], ["GPU_LOST"], []]
        assert (snapshot.hostname, snapshot.simulated) == ("a", True)
        assert len({gpu.pci_bus_id for gpu in snapshot.gpus}) == 11
        assert not client.find_fit(gpu_count=10).fits
        assert "XID_79" in [event.code for event in client.events().events]
        with pytest.raises(ValueError, match="index is 11; it must be from 0 to 10"):
            server.lose_gpu(11)
    with Client(server.address) as client, pytest.raises(UnavailableError):
        client.snapshot()
    with pytest.raises(RuntimeError, match="only within"):
        server.lose_gpu(0)


def test_rows_have_none_for_unknown_values_and_zero_for_zero():
    with SimulatedServer(2) as server, Client(server.address) as client:
        server.lose_gpu(1)
        idle, lost, bare, _ = to_rows([client.snapshot(), client.snapshot(fields="name")])
    keys = ("utilization.gpu_percent", "memory.used_bytes", "sharing.idle", "compute_mode")
    assert [idle[key] for key in keys] == [0, 0, True, "DEFAULT"]
    assert [lost[key] for key in keys] == [None, None, False, None]
    assert (lost["health.state"], lost["health.conditions"]) == ("UNHEALTHY", "GPU_LOST")
    assert idle.keys() == lost.keys() == bare.keys()
    known = {key for key, value in bare.items() if value is not None}
    assert known == {"hostname", "sample_time", "index", "uuid", "name"}
    assert idle["sample_time"].tzinfo == timezone.utc


def test_the_server_does_not_outlive_a_test_that_is_killed():
    script = "from gpustat_svc.testing import *\nwith SimulatedServer(1): input('ready\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as test:
        test.stdout.readline()
        (server,) = psutil.Process(test.pid).children()
        test.kill()
    eventually(lambda: not is_alive(server))


def test_the_example_places_jobs_on_healthy_nodes_until_they_are_full():
    result = subprocess.run(
        [sys.executable, EXAMPLE], capture_output=True, text=True, timeout=2 * TIMEOUT_SECONDS
    )
    assert result.stderr == ""
    assert result.stdout == "train -> node1\nevaluate -> node3\nsweep -> None\n"
