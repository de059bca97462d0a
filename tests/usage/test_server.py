"""GetUsage on real servers, through the clients."""

import signal
import time
from datetime import datetime, timedelta

import pytest

from gpustat_client import AsyncClient, InvalidRequestError
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.usage_pb2 import GetUsageRequest
from tests.double.machine import GIB, Error, Mig, uuid_of
from tests.harness import channel_to, eventually
from tests.state import patches
from tests.state.databases import locked, query

POD = "12345678-1234-1234-1234-123456789abc"


def seconds(server, **how):
    return {usage.name: usage.held_gpu_hours * 3600 for usage in server.client.usage(**how).usages}


def counted(server, *names, **how):
    """Wait until a server has counted some time for each of these, and return all that it has."""
    eventually(lambda: all(seconds(server, **how).get(name, 0) > 0.05 for name in names))
    return seconds(server, **how)


def write_count(machine):
    return (machine.state_dir / "state.db").read_bytes()[24:28]


@pytest.mark.parametrize("flags", [[], ["--no-state"]])
async def test_running_jobs_and_leases_count(machine, serve, flags):
    (machine.directory / f"var/log/pods/vision_train_{POD}").mkdir(parents=True)
    machine.add_process(machine.gpus[0], sm_percent=50, cgroup=f"0::/kubepods/pod{POD}/abc")
    began, server = time.monotonic(), serve(*flags)
    with server.client.lease(GIB, devices=1, owner=None, linger=60):
        counted(server, "1000", "")
    assert counted(server, "vision", by="namespace").keys() == {"vision", ""}
    async with AsyncClient(server.address) as client:
        response = await client.usage(since=timedelta(hours=1))
    job = next(usage for usage in response.usages if usage.name == "1000")
    assert 0 < job.busy_gpu_hours == job.held_gpu_hours < (time.monotonic() - began) / 3600
    assert 3600 - (time.monotonic() - began) < response.unobserved.ToMilliseconds() / 1000 < 3600


def test_usage_is_written_only_while_gpus_are_held_and_outlasts_a_kill(machine, serve):
    server = serve(patch=patches.checkpoint_quickly)
    server.sync_state()
    before = write_count(machine)
    time.sleep(1)  # This is many checkpoints.
    assert write_count(machine) == before
    machine.add_process(machine.gpus[0])
    machine.save()
    server.fresh()
    shown = counted(server, "1000")["1000"]
    eventually(lambda: write_count(machine) != before)
    total = "SELECT total(held_ms) / 1000 FROM usage_rows"
    eventually(lambda: query(machine.state_dir, total)[0][0] >= shown)
    server.stop(signal.SIGKILL)
    machine.gpus[0].processes.clear()
    assert seconds(serve())["1000"] >= shown


def test_a_stop_stores_the_time_of_an_idle_server(serve):
    since, server = datetime.now(), serve()
    server.sync_state()
    time.sleep(0.2)
    until = datetime.now()
    unobserved = server.client.usage(since=since, until=until).unobserved.ToMilliseconds()
    assert unobserved < (until - since).total_seconds() * 1000 - 150
    server.stop()
    later = serve().client.usage(since=since, until=until)
    assert later.unobserved.ToMilliseconds() == unobserved


def test_a_locked_database_loses_nothing(machine, serve):
    machine.add_process(machine.gpus[0])
    server = serve(patch=patches.retry_quickly)
    server.sync_state()
    with locked(machine.state_dir):
        response = server.client.usage()
        assert [finding.code for finding in response.findings] == ["STATE_UNAVAILABLE"]
    eventually(lambda: not server.client.usage().findings)
    shown = seconds(server)["1000"]
    server.stop()
    machine.gpus[0].processes.clear()
    assert seconds(serve())["1000"] >= shown - 0.01 > 1


def test_hidden_hours_stay_hidden_and_those_of_lost_cards_stay(machine, serve):
    first, second = Mig(uuid_of(1, "MIG")), Mig(uuid_of(2, "MIG"), instance=(2, 0))
    machine.gpus[0].enable_mig({0: first, 1: second})
    for uid, device in enumerate([first, second, *machine.gpus[1:]], start=1000):
        machine.add_process(device, uid=uid)
    server = serve()
    everybody = counted(server, "1000", "1001", "1002", "1003", "1004").keys() - {""}
    server.stop()
    for device in (first, second, *machine.gpus):
        device.processes.clear()

    def users(**variables):
        return seconds(serve(**variables)).keys() - {""}

    assert users(CUDA_VISIBLE_DEVICES="0,2") == {"1000", "1001", "1003"}
    assert users(CUDA_VISIBLE_DEVICES=second.uuid) == {"1001"}
    assert users(CUDA_VISIBLE_DEVICES="") == set()
    machine.gpus[0].enable_mig({0: first})
    removed = machine.gpus.pop()
    assert users(NVIDIA_VISIBLE_DEVICES=f"{first.uuid},1,2") >= {"1000"}
    assert not users(NVIDIA_VISIBLE_DEVICES=f"{first.uuid},1,2") & {"1001", "1004"}
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    assert users() == everybody
    machine.uninstall()
    assert users() == everybody
    blind = serve(CUDA_VISIBLE_DEVICES=removed.uuid).client.usage()
    assert (len(blind.usages), len(blind.findings)) == (0, 1)


def test_bad_requests_are_refused(serve):
    server = serve()
    with pytest.raises(InvalidRequestError, match="start_time is after end_time"):
        server.client.usage(since=60, until=120)
    with pytest.raises(ValueError, match="by is 'pod'"):
        server.client.usage(by="pod")
    with channel_to(server.address) as channel:
        for fields, words in (
            ({"group_by": 9}, "group_by"),
            ({"end_time": {"seconds": 1 << 62}}, "end_time"),
        ):
            with pytest.raises(Exception, match=f"INVALID_ARGUMENT(.|\n)*{words}"):
                GpuStatsStub(channel).GetUsage(GetUsageRequest(**fields))
    assert server.client.usage(
        since=datetime(2, 1, 1), until=datetime(9998, 1, 1)
    ).unobserved.seconds
