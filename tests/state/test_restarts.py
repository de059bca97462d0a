"""What a server that starts records: all that has changed, and no old news."""

import signal
import time

import pytest

from gpustat_svc._base import identity
from tests.capacity.holders import Holders
from tests.capacity.patches import wait_for_slow_lookups
from tests.double.machine import GIB, Error, Gpu, Mig, uuid_of
from tests.harness import eventually, run
from tests.health.snapshots import event_codes, with_fatal_xid
from tests.state.databases import query

STOPS = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])


@pytest.fixture
def start(serve):
    """Starts a server, and waits until it has named the processes."""

    def start(*arguments, **variables):
        server = serve(*arguments, patch=wait_for_slow_lookups, **variables)
        server.fresh()
        return server

    return start


def codes(server):
    return [code for _index, code in event_codes(server)]


def events(server, code):
    return [event for event in server.client.events().events if event.code == code]


def store_jobs(machine, server):
    """Cause a write, which would otherwise take a minute."""
    count = len(events(server, "XID_13"))
    eventually(lambda: machine.raise_xid(machine.gpus[3], 13) or events(server, "XID_13")[count:])


def end_jobs(machine, server):
    machine.gpus[0].processes.clear()
    machine.save()
    server.fresh()


@STOPS
def test_a_gpus_health_and_the_nodes_faults_are_recorded_only_when_they_change(machine, start, how):
    server = with_fatal_xid(machine, start("--expect-gpus", 5))
    before = ["GPU_MISSING", "XID_79", "UNHEALTHY"]
    assert codes(server) == before
    server.stop(how)
    server = start("--expect-gpus", 5)
    assert codes(server) == before
    server.stop(how)
    run("clear-faults", 0, **machine.environment)
    after = [*before, "FAULTS_CLEARED", "FAULTS_CLEARED", "HEALTHY"]
    server = start()
    assert codes(server) == after
    server.stop(how)
    assert codes(start()) == after


@STOPS
def test_an_outage_is_recorded_once_and_so_is_its_end(machine, serve, start, how):
    def outages(server):
        # On a loaded machine, NVML can be slow to start.
        return [code for code in codes(server) if code != "NVML_STARTING"]

    machine.uninstall()
    for _ in range(2):
        server = serve()
        eventually(lambda s=server: "NVML_NOT_FOUND" in str(s.client.config().server.findings))
        assert outages(server) == ["NVML_NOT_FOUND"]
        server.stop(how)
    machine.install()
    server = start()
    assert outages(server) == ["NVML_NOT_FOUND", "DRIVER_RECOVERED"]
    began, ended = events(server, "NVML_NOT_FOUND") + events(server, "DRIVER_RECOVERED")
    between_ms = ended.event_time.ToMilliseconds() - began.event_time.ToMilliseconds()
    assert ended.duration.ToMilliseconds() >= between_ms - 500


@STOPS
@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_job_keeps_its_start_and_peak(machine, start, how, ends_meanwhile):
    started = int(time.time()) - 26
    pid = machine.add_process(machine.gpus[0], "train", used=70 * GIB, started=started)
    server = start()
    machine.gpus[0].processes[0].used = 10 * GIB
    machine.save()
    server.fresh()
    if how == signal.SIGKILL:
        store_jobs(machine, server)
    server.stop(how)
    if ends_meanwhile:
        machine.gpus[0].processes.clear()
    end_jobs(machine, server := start())
    server.sync_state()
    server.stop(how)
    (ended,) = events(start(), "PROCESS_ENDED")
    (job,) = ended.processes
    assert (job.pid, job.name, job.used_bytes) == (pid, "train", 70 * GIB)
    assert job.start_time.seconds == started
    assert 26 <= ended.duration.seconds <= time.time() - started


@pytest.mark.parametrize("cause", ["reused PID", "reboot"])
def test_another_process_with_the_same_pid_inherits_nothing(machine, start, cause):
    pid = machine.add_process(machine.gpus[0], used=70 * GIB)
    start().stop()
    machine.gpus[0].processes[0].used = GIB
    if cause == "reboot":
        machine.reboot()
    else:
        machine.write_file(f"proc/{pid}/stat", f"{pid} (a) S 0{' 0' * 17} 5000 0\n")
    end_jobs(machine, server := start())
    peaks = [event.processes[0].used_bytes for event in events(server, "PROCESS_ENDED")]
    assert peaks == [70 * GIB, GIB]


def test_a_second_server_does_not_end_the_jobs_that_are_hidden_from_it(machine, start):
    own, other = (Mig(uuid_of(n, "MIG"), (n, 0)) for n in (0, 1))
    machine.gpus[0].enable_mig({0: own, 1: other})
    for device in (own, other, machine.gpus[1]):
        machine.add_process(device)
    store_jobs(machine, server := start())
    start(CUDA_VISIBLE_DEVICES=own.uuid).stop()
    assert not events(server, "PROCESS_ENDED")
    assert len(query(machine.state_dir, "SELECT * FROM open_events")) == 3


def test_an_overrun_and_an_intruder_are_not_recorded_again_after_a_reclaim(machine, start):
    owner = identity.process_ref(machine.add_process(machine.gpus[0], used=2 * GIB))
    shell = identity.process_ref(machine.add_process(Gpu(""), "sh"))
    requests = [
        {"size": GIB, "process": owner, "filter": {"devices": ["0"]}},
        {"process": shell, "filter": {"devices": ["1"]}},
    ]
    with Holders((server := start()).address) as holders:
        leases = [holders.granted(**request).lease for request in requests]
        machine.add_process(machine.gpus[1], "stranger", uid=1001)
        machine.save()
        eventually(lambda: server.fresh() and events(server, "LEASE_INTRUDED"))
        server.stop()
    with Holders((server := start("--lease-grace", "10m")).address) as holders:
        for lease, request in zip(leases, requests, strict=True):
            holders.granted(reclaim=lease, **request)
        assert server.fresh().gpus[1].processes[0].intruder
        assert [codes(server).count(f"LEASE_{c}") for c in ("OVERRUN", "INTRUDED")] == [1, 1]


def test_a_gpu_that_is_dead_before_it_is_identified_is_recorded_once(machine, start):
    with machine.broken(Error.GPU_IS_LOST, machine.gpus[1]):
        for _ in range(2):
            server = start()
            (event,) = server.client.events().events
            server.stop()
        assert (event.code, event.index, event.uuid) == ("UNHEALTHY", 1, "")
        assert codes(start(CUDA_VISIBLE_DEVICES="0")) == []
    assert event_codes(start())[1:] == [(1, "HEALTHY")]


def test_a_dead_gpu_is_no_news_when_a_new_server_cannot_identify_it(machine, start):
    with_fatal_xid(machine, start()).stop()
    with machine.broken(Error.GPU_IS_LOST, machine.gpus[0]):
        assert codes(start()) == ["XID_79", "UNHEALTHY"]


def test_damaged_rows_stop_nothing(machine, start):
    for gpu in machine.gpus:
        machine.add_process(gpu)
    start().stop()
    year_ten_million = "x'0a0908808080808080800142020801'"
    damage = ["event = x'ff'", "event = NULL", f"event = {year_ten_million}", "subject = x'00'"]
    for gpu, change in zip(machine.gpus, damage, strict=True):
        query(machine.state_dir, f"UPDATE open_events SET {change} WHERE device = '{gpu.uuid}'")
    end_jobs(machine, server := start())
    assert event_codes(server) == [(0, "PROCESS_ENDED")]
    assert not server.client.events().findings
