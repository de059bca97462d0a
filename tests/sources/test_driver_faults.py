"""When the whole driver fails, the cause is reported, and readings resume on the same stream."""

import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpustat_client import GpuStatsError
from gpustat_svc.agent.driver.supervisor import MAX_STUCK_WORKERS
from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.double.machine import Error
from tests.harness import TIMEOUT_SECONDS, channel_to, eventually, first, is_alive, run
from tests.sources import patches

SERVICE = "gpustat_svc.v1.GpuStats"


def serving(server, service=SERVICE):
    with channel_to(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=TIMEOUT_SECONDS)
    return response.status == response.SERVING


def readable(snapshot):
    return not snapshot.HasField("error") and snapshot.summary.healthy_count == 4


def never_disconnects(error):
    raise AssertionError(f"The stream broke: {error}")


def assert_outage(server, stream, code):
    snapshot = first(stream, lambda s: s.error.code == code)
    assert snapshot.error.fix
    for gpu in snapshot.gpus:
        assert not gpu.HasField("memory")
        assert gpu.health.state != pb.HEALTH_STATE_HEALTHY
    with pytest.raises(GpuStatsError) as caught:
        server.fresh()
    assert (caught.value.status, caught.value.code) == (grpc.StatusCode.UNAVAILABLE, code)
    assert [finding.code for finding in server.client.config().server.findings] == [code]
    assert not serving(server)
    assert serving(server, "")
    return snapshot


def assert_recovery(server, stream):
    first(stream, readable)
    eventually(lambda: serving(server))
    eventually(lambda: len(server.workers) == 1)


@pytest.mark.parametrize(
    ("fault", "function", "code"),
    [
        ("crash", "Count", "WORKER_DIED"),
        ("hang", "*", "NVML_UNRESPONSIVE"),
        ("wedge", "*", "NVML_UNRESPONSIVE"),
        ("wedge", "UtilizationRates", "NVML_UNRESPONSIVE"),
        (f"poison {Error.LIB_RM_VERSION_MISMATCH.value}", "*", "DRIVER_MISMATCH"),
        (Error.DRIVER_NOT_LOADED, "*", "DRIVER_NOT_LOADED"),
    ],
)
def test_a_driver_that_fails_while_serving(machine, serve, fault, function, code):
    server = serve(patch=patches.try_new_workers_quickly)
    stream = server.client.watch(interval=3600, on_disconnect=never_disconnects)
    first(stream, readable)
    with machine.broken(fault, function=function):
        snapshot = assert_outage(server, stream, code)
        assert [gpu.uuid for gpu in snapshot.gpus] == [gpu.uuid for gpu in machine.gpus]
    assert_recovery(server, stream)
    assert server.log.count(f"{code}: ") == 1


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("wedge", "NVML_UNRESPONSIVE", "nvmlInit did not return"),
        ("crash", "WORKER_DIED", "signal 11"),
        (Error.NO_PERMISSION, "DRIVER_DENIED", "not allowed"),
        (Error.UNKNOWN, "NVML_FAILED", "nvmlInit failed"),
    ],
)
def test_a_driver_that_fails_from_the_start(machine, serve, fault, code, words):
    with machine.broken(fault, function="Init"):
        server = serve(patch=patches.give_up_on_the_start_quickly)
        stream = server.client.watch(devices=[0, 1, 2, 3], on_disconnect=never_disconnects)
        snapshot = assert_outage(server, stream, code)
        assert words in snapshot.error.message
        assert not server.client.config().gpu_filtering.HasField("total_system_gpus")
    assert_recovery(server, stream)


def test_a_missing_library_is_reported_until_it_is_installed(machine, serve):
    machine.uninstall()
    server = serve()
    stream = server.client.watch(on_disconnect=never_disconnects)
    snapshot = assert_outage(server, stream, "NVML_NOT_FOUND")
    assert "file too short" in snapshot.error.message
    assert not snapshot.simulated
    assert not snapshot.gpus
    assert "--simulate" in server.log

    shown = run("show", "--server", server.address)
    assert (shown.returncode, shown.stdout, shown.stderr.count("\n")) == (3, "", 1)
    assert "NVML_NOT_FOUND" in shown.stderr
    assert "error NVML_NOT_FOUND" in run("config", "--server", server.address).stdout

    machine.install()
    assert_recovery(server, stream)


def test_no_gpus_is_an_error_not_an_empty_list(machine, serve):
    gpus, machine.gpus = machine.gpus, []
    server = serve()
    stream = server.client.watch()
    assert_outage(server, stream, "NO_GPUS")
    machine.gpus = gpus
    machine.save()
    assert_recovery(server, stream)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_worker_that_is_killed_or_frozen_is_replaced(serve, how):
    server = serve()
    stream = server.client.watch(interval=3600, on_disconnect=never_disconnects)
    first(stream, readable)
    (worker,) = server.workers
    worker.send_signal(how)
    first(stream, lambda s: s.error.code == "WORKER_DIED")
    assert_recovery(server, stream)
    assert server.workers != [worker]


def test_no_worker_holds_a_driver_that_needs_reloading(machine, serve):
    server = serve()
    stream = server.client.watch()
    first(stream, readable)
    (worker,) = server.workers
    machine.break_calls(Error.GPU_IS_LOST, function="Handle")
    first(stream, lambda s: s.error.code == "NO_GPU_READABLE")
    machine.break_calls(Error.LIB_RM_VERSION_MISMATCH, function="Init")
    eventually(lambda: not is_alive(worker))


def test_the_pause_file_releases_the_driver(serve, tmp_path):
    pause = tmp_path / "pause"
    pause.touch()
    server = serve("--pause-file", pause)
    stream = server.client.watch(interval=3600, on_disconnect=never_disconnects)
    for _ in range(2):
        pause.touch()
        assert str(pause) in assert_outage(server, stream, "PAUSED").error.message
        assert server.workers == []
        pause.unlink()
        assert_recovery(server, stream)


def test_the_pause_file_releases_a_hung_driver(machine, serve, tmp_path):
    server = serve("--pause-file", tmp_path / "pause")
    stream = server.client.watch()
    first(stream, readable)
    machine.break_calls("wedge")
    first(stream, lambda s: s.HasField("error"))
    (tmp_path / "pause").touch()
    assert_outage(server, stream, "PAUSED")
    assert server.workers == []


def test_workers_that_cannot_be_killed_are_capped(machine, serve):
    machine.break_calls("freeze", function="Count")
    server = serve(patch=patches.make_workers_unkillable)
    stream = server.client.watch()
    assert_outage(server, stream, "WORKERS_STUCK")
    stuck = server.workers
    assert len(stuck) == MAX_STUCK_WORKERS
    machine.repair()
    for worker in stuck:
        worker.kill()
    assert_recovery(server, stream)
