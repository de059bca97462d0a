"""Which devices take a demand now, and why the others do not."""

import json

import pytest
from grpc import StatusCode

from gpustat_client import GpuStatsError
from gpustat_svc.v1.gpu_stats_pb2 import FindFitRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.capacity import patches
from tests.double.machine import GIB, MIB, Error, Mig, memory, numbered_gpu, uuid_of
from tests.harness import channel_to, eventually, refused, run

EXCLUSIVE, PROHIBITED, OVERHEATED = 3, 2, 0x20


def verdicts(response):
    assert all(bool(v.code) == bool(v.message) != v.fits for v in response.verdicts)
    return [verdict.code for verdict in response.verdicts]


def chosen(response):
    assert response.fits == bool(response.uuids)
    return [int(uuid[-2:], 16) for uuid in response.uuids]


def test_each_refusal_has_its_reason(machine, serve):
    machine.gpus = [numbered_gpu(number) for number in range(10)]
    small, full, lost, faulty, prohibited, taken, unified, mig_parent, hot, _healthy = machine.gpus
    small.memory, full.memory = memory(4 * GIB), memory(used=75 * GIB)
    faulty.remapped_rows, prohibited.compute_mode = (0, 0, 0, 1), PROHIBITED
    taken.compute_mode, unified.memory = EXCLUSIVE, Error.NOT_SUPPORTED
    machine.add_process(taken)
    mig_parent.enable_mig({0: Mig(uuid_of(20, "MIG"))})
    hot.throttle_mask, hot.memory = OVERHEATED, memory(used=GIB)
    machine.break_calls(Error.GPU_IS_LOST, lost)
    server = serve()
    response = server.client.find_fit(8 * GIB, gpu_count=2)
    assert verdicts(response) == [
        *("TOO_SMALL", "BUSY", "UNHEALTHY", "UNHEALTHY", "PROHIBITED", "BUSY"),
        *("MEMORY_UNKNOWN", "MIG_ENABLED", "", ""),
    ]
    assert chosen(response) == [9, 8]  # The degraded one is fuller, and still comes last.
    assert response.verdicts[1].message.startswith("GPU 1 has only 4,608 MiB available, and its")
    available = [
        v.available_bytes if v.HasField("available_bytes") else None for v in response.verdicts
    ]
    assert available[2:8] == [0, 0, 0, 0, None, 0]
    assert chosen(server.client.find_fit(8 * GIB, gpu_count=3)) == []
    assert chosen(server.client.find_fit(500 * GIB)) == []
    assert chosen(server.client.find_fit(devices=6)) == [6]
    assert verdicts(server.client.find_fit(GIB, devices=[8, 9], healthy_only=True)) == [
        "FILTERED",
        "",
    ]


def test_pack_and_spread_use_a_fresh_reading(machine, serve):
    client = serve("--interval", "1h").client
    client.snapshot()
    for gpu, used in zip(machine.gpus, (20, 60, 78, 0), strict=True):
        gpu.memory = memory(used=used * GIB)
    machine.save()
    assert chosen(client.find_fit(8 * GIB, gpu_count=2)) == [1, 0]
    assert chosen(client.find_fit(8 * GIB, gpu_count=2, spread=True)) == [3, 0]


def test_the_drivers_reserved_memory_cannot_be_leased(machine, serve):
    machine.gpus[0].memory = memory(15_360 * MIB, 450 * MIB)
    client = serve(CUDA_VISIBLE_DEVICES="0").client
    assert verdicts(client.find_fit(15_000 * MIB)) == ["TOO_SMALL"]
    assert client.find_fit(14_910 * MIB).fits
    assert not client.find_fit(14_910 * MIB + 1).fits


def test_two_replicas_are_not_two_gpus(machine, serve, kubelet):
    del machine.gpus[1:]
    kubelet.advertise(machine.gpus, 10)
    client = serve("--kubelet-socket", kubelet.path).client
    assert not client.find_fit(GIB, gpu_count=2).fits
    assert not client.find_fit(GIB, gpu_count=2, devices=kubelet.allocatable["nvidia.com/gpu"]).fits


def test_a_whole_device_must_be_idle(machine, serve, kubelet):
    machine.gpus = [numbered_gpu(number) for number in range(6)]
    computing, held, foreign, unlisted, desktop, old = machine.gpus
    machine.add_process(computing, used=MIB, lists=("Compute", "Graphics"))
    kubelet.place("ml/train", held.uuid)
    foreign.memory = memory(used=2 * GIB)  # By a process of another container.
    machine.break_calls(Error.NO_PERMISSION, unlisted, "ComputeProcesses")
    desktop.memory = memory(used=GIB)
    machine.add_process(desktop, "Xorg", used=GIB, lists=("Graphics",))
    old.memory_v2 = Error.NOT_SUPPORTED  # Its reserve then counts as used.
    server = serve("--kubelet-socket", kubelet.path)
    eventually(lambda: server.fresh().gpus[4].processes[0].name)
    assert verdicts(server.client.find_fit()) == ["BUSY", "BUSY", "BUSY", "USE_UNKNOWN", "", ""]
    sharing = [gpu.sharing for gpu in server.fresh().gpus]
    idle = [part.idle if part.HasField("idle") else None for part in sharing]
    assert idle == [False, False, False, None, True, True]


def test_mig_devices_are_offered_on_request_and_siblings_share_an_account(machine, serve):
    slots = [Mig(uuid_of(16 + n, "MIG"), at) for n, at in enumerate([(1, 0), (1, 1), (2, 0)])]
    machine.gpus[0].enable_mig(dict(enumerate(slots)))
    client = serve(CUDA_VISIBLE_DEVICES="0").client
    assert verdicts(client.find_fit(GIB)) == ["MIG_ENABLED"]
    assert verdicts(client.find_fit(GIB, gpu_count=2, allow_mig=True)) == ["MIG_ENABLED"]
    with client.lease(6 * GIB, allow_mig=True) as lease:
        assert lease.uuids == (slots[0].uuid,)
        assert verdicts(client.find_fit(6 * GIB, allow_mig=True)) == ["BUSY", "BUSY", ""]
        assert verdicts(client.find_fit(allow_mig=True, devices=slots[1].uuid)) == ["BUSY"]


def test_an_xid_zeroes_available_memory_before_the_next_reading(machine, serve):
    client = serve(patch=patches.take_only_one_reading).client
    before = client.snapshot()
    machine.raise_xid(machine.gpus[0], 79)
    after = eventually(lambda: not (s := client.snapshot()).gpus[0].sharing.available_bytes and s)
    assert after.sample_time == before.sample_time


@pytest.mark.parametrize(
    ("demand", "cause"),
    [
        ({}, "either memory_bytes, or whole_device"),
        ({"whole_device": False}, "either memory_bytes, or whole_device"),
        ({"memory_bytes": 0}, "memory_bytes is 0"),
        ({"memory_bytes": 1, "gpu_count": 0}, "gpu_count is 0"),
        ({"memory_bytes": 1, "placement": 9}, "placement is 9"),
        ({"memory_bytes": 1, "filter": {"min_free_bytes": -1}}, "min_free_bytes is -1"),
    ],
)
def test_an_invalid_demand_is_refused_with_its_cause(simulated, demand, cause):
    with channel_to(simulated.address) as channel, pytest.raises(Exception, match=cause) as error:
        GpuStatsStub(channel).FindFit(FindFitRequest(demand=demand))
    assert error.value.code() == StatusCode.INVALID_ARGUMENT


def test_fit_and_leases_fail_without_a_driver(machine, serve):
    machine.uninstall()
    client = serve().client
    with pytest.raises(GpuStatsError) as error:
        client.find_fit(GIB)
    assert error.value.code == "NVML_NOT_FOUND"
    with pytest.raises(GpuStatsError) as error, client.lease(GIB):
        pass
    assert error.value.code == "NVML_NOT_FOUND"


def test_the_fit_command_waits_for_the_grace_period_to_end(machine, serve):
    machine.gpus[0].memory = memory(used=79 * GIB)
    server = serve("--lease-grace", "2s")
    at = ("fit", "--server", server.address)
    result = run(*at, "--memory", "8GiB", "--json")
    assert (result.returncode, json.loads(result.stdout)["uuids"]) == (0, [uuid_of(1)])
    result = run(*at, "--memory", "8GiB", "--gpus", 4)
    assert result.returncode == 1
    assert "it needs 4 distinct devices, and 3 would do" in result.stdout
    assert "GPU 0 has only 512 MiB available, and its" in result.stdout
    assert "must be more than zero bytes" in refused(*at, "--memory", "0GiB")
    assert "names no visible GPU" in refused(*at, "--devices", 7)
