"""CUDA_VISIBLE_DEVICES as a boundary of the running server."""

import os

import pytest

from gpustat_client import GpuStatsError
from tests.double.machine import GIB, Error, Mig, uuid_of
from tests.harness import first, missing


def refusal(server, device):
    with pytest.raises(GpuStatsError) as caught:
        server.fresh(devices=device)
    return caught.value.status, caught.value.code, str(caught.value).replace(device, "X")


def test_every_rpc_and_the_log_agree(machine, serve):
    hidden = machine.gpus[1]
    pid = machine.add_process(hidden, "secret")
    server = serve(CUDA_VISIBLE_DEVICES="2,0,abc,9")
    snapshots = [server.fresh(), server.fresh(), next(server.client.watch())]
    config = server.client.config()

    for snapshot in snapshots:
        assert [gpu.index for gpu in snapshot.gpus] == [0, 2]
        assert (snapshot.summary.gpu_count, snapshot.summary.memory.total_bytes) == (2, 160 * GIB)
        assert snapshot.filtering_active
    filtering = config.gpu_filtering
    assert filtering.cuda_visible_devices == "2,0,abc,9"
    assert filtering.visible_gpu_ids == filtering.cuda_gpu_ids == [2, 0]
    assert (filtering.visible_gpu_count, filtering.total_system_gpus) == (2, 4)
    everything = f"{snapshots} {config} {server.log}"
    for secret in (hidden.uuid, hidden.pci_bus_id, f"pid: {pid}", "secret"):
        assert secret not in everything

    assert "CUDA_VISIBLE_DEVICES='2,0,abc,9': 2 of 4 GPUs visible, ids [2, 0]." in server.log
    assert server.log.count("'abc' is not") == server.log.count("'9' names no GPU") == 1


def test_a_hidden_gpu_looks_like_one_that_does_not_exist(machine, serve):
    server = serve(CUDA_VISIBLE_DEVICES="0")
    hidden = machine.gpus[3]
    assert refusal(server, "3") == refusal(server, "7")
    assert refusal(server, hidden.uuid) == refusal(server, uuid_of(7))
    assert refusal(server, hidden.pci_bus_id) == refusal(server, "00000000:EE:00.0")
    assert [gpu.index for gpu in server.fresh(devices="GPU-a").gpus] == [0]  # Not ambiguous.


def test_a_mig_uuid_shows_its_parent_with_only_that_device(machine, serve):
    ours, theirs = Mig(uuid_of(1, "MIG"), (1, 0)), Mig(uuid_of(2, "MIG"), (2, 0))
    machine.gpus[2].enable_mig({0: theirs, 1: ours})
    machine.add_process(theirs)
    pid = machine.add_process(ours)
    server = serve(CUDA_VISIBLE_DEVICES=ours.uuid)
    for devices in ((), 2, ours.uuid):
        (gpu,) = server.fresh(devices=devices).gpus
        assert (gpu.index, [device.uuid for device in gpu.mig_devices]) == (2, [ours.uuid])
        assert [process.pid for process in gpu.processes] == [pid]
    assert refusal(server, theirs.uuid)[1] == "DEVICE_NOT_FOUND"


@pytest.mark.parametrize("value", ["2,3", "void"])
def test_nvidia_visible_devices_is_reported_and_not_applied(machine, serve, value):
    del machine.gpus[2:]
    server = serve(NVIDIA_VISIBLE_DEVICES=value)
    assert [gpu.index for gpu in server.fresh().gpus] == [0, 1]
    filtering = server.client.config().gpu_filtering
    assert (filtering.nvidia_visible_devices, filtering.filtering_active) == (value, False)


@pytest.mark.parametrize("value", ["", os.fsdecode(b"\xff\x1b[2J")], ids=["empty", "bytes"])
def test_a_value_that_names_nothing_hides_everything(serve, value):
    server = serve(CUDA_VISIBLE_DEVICES=value)
    snapshot = server.fresh()
    assert (list(snapshot.gpus), snapshot.summary.HasField("gpu_count")) == ([], True)
    assert server.client.config().gpu_filtering.HasField("cuda_visible_devices")
    assert "\x1b" not in server.log


def test_the_rule_is_an_option(serve):
    server = serve(GPUSTAT_VISIBILITY_RULE="cuda", CUDA_VISIBLE_DEVICES="1,abc,2")
    assert [gpu.index for gpu in server.fresh().gpus] == [1]


@pytest.mark.parametrize(
    ("function", "instances"),
    [("ComputeInstanceId", [(1, 0), (1, 1)]), ("GpuInstanceId", [(0, 0), (2, 0)])],
)
def test_an_unknown_instance_id_does_not_reveal_a_hidden_mig_device(
    machine, serve, function, instances
):
    theirs, ours = (Mig(uuid_of(n, "MIG"), instance) for n, instance in enumerate(instances))
    gpu = machine.gpus[0]
    gpu.enable_mig({0: theirs, 1: ours})
    machine.add_process(theirs)
    pid = machine.add_process(ours)
    machine.break_calls(Error.UNKNOWN, ours, function)
    server = serve(CUDA_VISIBLE_DEVICES=ours.uuid)
    assert [process.pid for process in server.fresh().gpus[0].processes] == [pid]

    by_path = serve(CUDA_VISIBLE_DEVICES="MIG-{}/{}/{}".format(gpu.uuid, *theirs.instance))
    assert [device.uuid for device in by_path.fresh().gpus[0].mig_devices] == [theirs.uuid]

    machine.break_calls(Error.UNKNOWN, gpu, "MigMode")
    assert missing(server.fresh().gpus[0])["processes"] == "FAILED"


def test_a_synthetic_index_does_not_make_a_gpu_visible(machine, serve):
    gpus = list(machine.gpus)
    del machine.gpus[2]
    server = serve(CUDA_VISIBLE_DEVICES="0,3")
    server.fresh()
    machine.gpus = gpus  # It takes the next free index, 3, while to NVML it is 2.
    machine.save()
    assert [gpu.index for gpu in server.fresh().gpus] == [0]


def test_a_gpu_unreadable_at_start_keeps_its_index_while_others_come_and_go(machine, serve):
    gpus = list(machine.gpus)
    with machine.broken(Error.GPU_IS_LOST, gpus[1], "Handle"):
        server = serve(CUDA_VISIBLE_DEVICES="1,4")
        stream = server.client.watch(devices=gpus[1].uuid)
        assert not next(stream).gpus
        machine.gpus = gpus[:3]
    first(stream, lambda snapshot: snapshot.gpus)
    machine.gpus = gpus
    machine.save()
    assert [(gpu.index, gpu.uuid) for gpu in server.fresh().gpus] == [(1, gpus[1].uuid)]
    assert server.client.config().gpu_filtering.total_system_gpus == 4


@pytest.mark.parametrize("rule", ["lenient", "cuda"])
def test_a_jetsons_uuid_is_accepted_as_it_is_printed(machine, serve, rule):
    uuid = machine.gpus[1].uuid = "0d1e2f3a-4b5c-5d6e-8f70-8192a3b4c5d6"
    server = serve("--visibility-rule", rule, CUDA_VISIBLE_DEVICES=uuid)
    assert [gpu.index for gpu in server.fresh(devices=[uuid, uuid[:13].upper()]).gpus] == [1]
    assert not server.client.config().gpu_filtering.findings
