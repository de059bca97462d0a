"""`SimulatedServer` and `to_rows`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timezone

import psutil
import pytest

from gpustat_client import Client, UnavailableError, to_rows
from gpustat_svc.testing import SimulatedServer
from tests.double.machine import GIB
from tests.harness import codes, environment, eventually, is_alive, missing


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
        with pytest.raises(ValueError, match=r"percent is 50\.0; it must be an int"):
            server.set_load(0, utilization_percent=50.0)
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


def test_the_server_does_not_outlive_a_test_that_is_killed(tmp_path):
    script = "from gpustat_svc.testing import *\nwith SimulatedServer(1): input('ready\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    variables = environment(TMPDIR=str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", script], env=variables, **pipes) as test:
        test.stdout.readline()
        (server,) = psutil.Process(test.pid).children()
        test.kill()
    eventually(lambda: not is_alive(server))
    assert list(tmp_path.iterdir()) == []


def test_a_load_shows_in_the_figures_and_in_fits():
    with SimulatedServer(1) as server, Client(server.address) as client:

        def figures():
            (gpu,) = client.snapshot().gpus
            processes = [(process.used_bytes, process.sm_percent) for process in gpu.processes]
            return gpu.memory.used_bytes, gpu.utilization.gpu_percent, processes, gpu.sharing.idle

        server.set_load(0, used_bytes="60GiB")
        assert figures() == (60 * GIB, 0, [(60 * GIB, 0)], False)
        assert client.snapshot().gpus[0].processes[0].HasField("idle_since_time")
        assert [client.find_fit(size).fits for size in (None, "20GiB", "19GiB")] == [0, 0, 1]
        server.set_load(0, utilization_percent=90)
        assert figures() == (60 * GIB, 90, [(60 * GIB, 90)], False)
        assert not client.find_fit("1GiB", max_utilization_percent=50).fits
        for name, value in [
            *(("used_bytes", size) for size in (-1, 80 * GIB, "8G", float("nan"), [])),
            *(("utilization_percent", percent) for percent in (-1, 101, 0.5, "9")),
        ]:
            with pytest.raises(ValueError, match=f"^{name}"):
                server.set_load(0, **{name: value})
        server.set_load(0, used_bytes=0)
        assert figures() == (0, 90, [(0, 90)], False)
        server.set_load(0, utilization_percent=0)
        assert figures() == (0, 0, [], True)
        assert missing(client.snapshot().gpus[0])["unified_memory"] == "UNSUPPORTED"


def test_heal_ends_the_faults_of_one_gpu_and_they_can_come_back():
    with SimulatedServer(2) as server, Client(server.address) as client:
        server.raise_xid(1, 79)
        for _ in range(2):
            server.raise_xid(0, 79)
            server.raise_xid(0, 9999)
            server.lose_gpu(0)
            assert set(codes(client.snapshot().gpus[0])) == {"XID_79", "XID_9999", "GPU_LOST"}
            server.heal(0)
            assert [codes(gpu) for gpu in client.snapshot().gpus] == [[], ["XID_79"]]
            assert client.find_fit(healthy_only=True).fits


def test_a_restart_keeps_the_hardwares_state_and_lets_holders_go_first():
    with (
        SimulatedServer(5) as server,
        ThreadPoolExecutor() as threads,
        Client(server.address) as client,
    ):
        server.set_load(1, GIB, 30)
        server.lose_gpu(2)
        for index in (3, 4):
            server.raise_xid(index, 79)
        server.heal(4)
        lease, address, before = client.acquire(devices=0), server.address, client.snapshot()
        waiter = threads.submit(client.acquire, devices=0)
        eventually(lambda: client.snapshot().waiters)
        server.restart()
        with Client(address) as fresh:
            after = fresh.snapshot()
        assert (server.address, after.hostname) == (address, before.hostname)
        assert after.server_start_time != before.server_start_time
        assert [gpu.uuid for gpu in after.gpus] == [gpu.uuid for gpu in before.gpus]
        assert [codes(gpu) for gpu in after.gpus] == [[], [], ["GPU_LOST"], ["XID_79"], []]
        assert after.gpus[1].processes == before.gpus[1].processes
        eventually(lambda: (now := client.snapshot()).waiters and not now.recovering)
        assert (lease.held, waiter.done()) == (True, False)
        lease.release()
        assert waiter.result().uuids == lease.uuids
