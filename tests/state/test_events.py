"""ListEvents, and the clients and command that call it."""

import json
import re
from datetime import datetime, timedelta

import grpc
import pytest

from gpustat_client import AsyncClient, GpuStatsError
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.double.machine import GIB, Error, Mig, uuid_of
from tests.harness import channel_to, eventually, refused, run
from tests.health.snapshots import event_codes, wait_for_codes, xids
from tests.state.databases import HOUR_NS, add_events


def test_events_tell_what_happened_in_the_night(machine, serve, tmp_path):
    gpu = machine.gpus[0]
    pid = machine.add_process(gpu, "train", used=GIB, cgroup="0::/slurmstepd.scope/job_9")
    server = serve("--pause-file", pause := tmp_path / "pause")
    eventually(lambda: server.fresh().gpus[0].processes[0].workload.slurm_job_id)
    with server.client.lease(GIB, devices=0, holder="alice: train.py"):
        for gpu.processes[0].used in (3 * GIB, 2 * GIB):
            machine.save()
            server.fresh()
        with machine.broken(Error.GPU_IS_LOST, gpu):
            server.fresh()
            machine.raise_xid(gpu, 79)
            wait_for_codes(server, ["GPU_LOST", "XID_79"])
            gpu.processes.clear()
        server.fresh()
    eventually(lambda: not server.fresh().gpus[0].sharing.tenants)
    pause.touch()
    eventually(lambda: server.client.config().server.findings)
    pause.unlink()
    eventually(server.fresh)
    server.stop()
    run("cordon", 0, "--reason", "RMA", SUDO_USER="bob", **machine.environment)

    output = run("events", "--since", "12h", "--server", serve().address).stdout
    events = (line.partition(" Remedy: ")[0] for line in output.splitlines())
    lines = [re.sub(r"\d:\d\d:\d\d", "T", " ".join(line.split()[2:])) for line in events]
    process = f"train (PID {pid}, user 1000, job 9, peak 3,072 MiB)"
    xid = "The driver reported XID 79: the GPU fell off the bus."
    unhealthy = "GPU 0 UNHEALTHY The GPU's health is UNHEALTHY."
    lost = "GPU_LOST: The driver can no longer reach this GPU."
    assert lines == [
        "GPU 0 LEASE_GRANTED alice: train.py got a lease for 1,024 MiB.",
        f"{unhealthy} {lost}",
        f"GPU 0 XID_79 {xid} On the GPU: {process}.",
        f"{unhealthy} {lost} XID_79: {xid}",
        f"{unhealthy} XID_79: {xid}",
        f"GPU 0 PROCESS_ENDED {process}, seen for T.",
        "GPU 0 LEASE_RELEASED alice: train.py released a lease for 1,024 MiB. It lasted T.",
        f"node PAUSED Reading is paused while {pause} exists.",
        "node DRIVER_RECOVERED The driver can be read again. It lasted T.",
        "GPU 0 CORDONED Cordoned by bob: RMA.",
        f"{unhealthy} XID_79: {xid} CORDONED: Cordoned by bob: RMA.",
    ]
    for verb in ("got", "released"):
        assert f"alice: train.py {verb} a lease for 1,024 MiB on {gpu.uuid}." in server.log


def test_a_process_does_not_end_just_because_the_list_fails(machine, serve):
    machine.add_process(machine.gpus[0])
    server = serve()
    server.fresh()
    with machine.broken(Error.UNKNOWN, machine.gpus[0], "ComputeProcesses"):
        server.fresh()
    server.fresh()
    assert event_codes(server) == []


def test_the_events_of_hidden_gpus_and_mig_devices_stay_hidden(machine, serve):
    parent = machine.gpus[0]
    own, other = (Mig(uuid_of(n, "MIG"), (n, 0)) for n in (0, 1))
    parent.enable_mig({0: own, 1: other})
    machine.add_process(own, "mine")
    for device in (other, machine.gpus[1]):
        machine.add_process(device, "secret")
    server = serve()
    eventually(lambda: all(p.name for gpu in server.fresh().gpus for p in gpu.processes))
    with server.client.lease(GIB, devices=other.uuid, allow_mig=True, holder="secret"):
        for gpu in machine.gpus[:2]:
            machine.raise_xid(gpu, 31)
        eventually(lambda: xids(server.fresh(), 1))
    own.processes, other.processes, machine.gpus[1].processes = [], [], []
    machine.save()
    server.fresh()
    assert str(server.client.events()).count('"secret') >= 5

    limited = serve(CUDA_VISIBLE_DEVICES=own.uuid).client
    for response in (limited.events(), server.client.events(devices=own.uuid)):
        names = [(event.code, [p.name for p in event.processes]) for event in response.events]
        assert names == [("XID_31", ["mine"]), ("PROCESS_ENDED", ["mine"])]
    for hidden in (1, machine.gpus[1].uuid, other.uuid):
        with pytest.raises(GpuStatsError, match="names no visible GPU"):
            limited.events(devices=hidden)


async def test_pages_cover_every_event_once_and_in_order(machine, serve):
    uuids = [gpu.uuid for gpu in machine.gpus]
    add_events(machine.state_dir, uuids, ["old"] * 4, age_ns=13 * HOUR_NS)
    add_events(machine.state_dir, uuids, messages := [str(n) for n in range(2500)])
    server = serve()
    assert len(server.client.events().events) == 2504
    async with AsyncClient(server.address) as client:
        response = await client.events(since=timedelta(hours=12))
    assert [event.message for event in response.events] == messages
    assert server.client.events(since=datetime.now() - timedelta(hours=12)) == response
    assert [e.message for e in server.client.events(since=3600, devices=1).events] == messages[1::4]

    with channel_to(server.address) as channel:
        list_events = GpuStatsStub(channel).ListEvents
        page = list_events(ListEventsRequest(page_size=5))
        page = list_events(ListEventsRequest(page_size=2, page_token=page.next_page_token))
        assert [event.message for event in page.events] == ["1", "2"]
        assert len(list_events(ListEventsRequest(page_size=10**6)).events) == 1000
        for seconds, count in ((2**62, 0), (-(2**62), 1000)):
            assert (
                len(list_events(ListEventsRequest(start_time={"seconds": seconds})).events) == count
            )
        for request, words in (({"page_size": -1}, "negative"), ({"page_token": "x"}, "'x'")):
            with pytest.raises(grpc.RpcError, match=words):
                list_events(ListEventsRequest(**request))


def test_large_events_fit_in_grpcs_message_limit(machine, serve):
    add_events(machine.state_dir, [machine.gpus[0].uuid], ["x" * 10_000] * 600)
    assert len(serve().client.events().events) == 600


def test_the_commands_options(machine, serve):
    add_events(machine.state_dir, [gpu.uuid for gpu in machine.gpus], "abcd", age_ns=30 * HOUR_NS)
    options = ("events", "--server", serve().address)
    assert run(*options).stdout == "There are no events in that time.\n"
    response = json.loads(run(*options, "--since", "2d", "--devices", "1,3", "--json").stdout)
    assert [event["message"] for event in response["events"]] == ["b", "d"]
    assert "neither a duration" in refused(*options, "--since", "yesterday")
    assert "devices: '9' names no visible GPU" in refused(*options, "--devices", 9)
