"""Activity from GPM, and the topology."""

import pytest

from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.double.machine import BUSY_GPM, MIB, NVLINK, Error, Mig, uuid_of
from tests.harness import codes, eventually, missing

BUSY = pb.Activity(
    graphics_percent=90,
    sm_percent=80,
    sm_occupancy_percent=30,
    tensor_percent=50.5,
    dram_percent=40,
    pcie_sent_bytes_per_second=100 * MIB,
    pcie_received_bytes_per_second=200 * MIB,
    nvlink_received_bytes_per_second=3000 * MIB,
    nvlink_sent_bytes_per_second=4000 * MIB,
)


def missing_activity(gpu):
    return {field: reason for field, reason in missing(gpu).items() if "activity" in field}


def once_sampled(server):
    def gpus():
        gpus = server.fresh().gpus
        return all("TIMED_OUT" not in missing_activity(gpu).values() for gpu in gpus) and gpus

    return eventually(gpus)


def test_activity_or_the_reason_why_it_is_missing(machine, serve):
    good, odd, denied, _without_gpm = machine.gpus
    good.gpm, denied.gpm = BUSY_GPM, Error.NO_PERMISSION
    odd.gpm = {id_: value for id_, value in BUSY_GPM.items() if id_ != 60} | {2: "nan", 20: -1}
    gpus = once_sampled(serve())
    assert gpus[0].activity == BUSY
    assert list(map(missing_activity, gpus)) == [
        {},
        {
            "activity.sm_percent": "FAILED",
            "activity.pcie_sent_bytes_per_second": "FAILED",
            "activity.nvlink_received_bytes_per_second": "UNSUPPORTED",
        },
        {"activity": "DENIED"},
        {"activity": "UNSUPPORTED"},
    ]
    assert (gpus[1].activity.HasField("sm_percent"), gpus[1].activity.dram_percent) == (False, 40)
    assert all(gpu.power.draw_watts and not codes(gpu) for gpu in gpus)


def test_old_activity_is_not_served_after_a_failure_and_it_recovers(machine, serve):
    machine.gpus[0].gpm = BUSY_GPM
    server = serve()
    once_sampled(server)
    with machine.broken(Error.NO_PERMISSION, function="GpmSample"):
        eventually(lambda: not server.fresh().gpus[0].HasField("activity"))
    eventually(lambda: server.fresh().gpus[0].activity == BUSY)


def test_mig_instances_have_activity_and_no_sample_leaks(machine, serve):
    parent = machine.gpus[0]
    instances = [(1, 0), (1, 1), (2, 0)]
    slots = {
        n: Mig(uuid_of(n, "MIG"), ids, gpm=BUSY_GPM | {1: ids[0]})
        for n, ids in enumerate(instances)
    }
    parent.enable_mig(slots)
    for gpu in machine.gpus:
        gpu.gpm = BUSY_GPM
    machine.count_calls()
    machine.break_calls("sleep 20", function="GpmSample")  # The double aborts if two overlap.
    server = serve()
    gpu = once_sampled(server)[0]
    assert [device.activity.graphics_percent for device in gpu.mig_devices] == [1, 1, 2]
    assert missing_activity(gpu) == {"activity": "UNSUPPORTED"}

    del slots[2]
    machine.save()
    server.fresh()
    calls = machine.take_calls()
    assert (calls["GpmSampleAlloc"], calls["GpmSampleFree"]) == (10, 2)
    del machine.gpus[3]
    machine.save()
    server.fresh()
    server.stop()
    calls += machine.take_calls()
    assert calls["GpmSampleAlloc"] == calls["GpmSampleFree"]
    assert "WORKER_DIED" not in server.log


def test_a_gpu_that_hangs_in_gpm_leaves_the_others_healthy(machine, serve):
    for gpu in machine.gpus:
        gpu.gpm = BUSY_GPM
    server = serve()
    once_sampled(server)
    machine.break_calls("hang", machine.gpus[0], "GpmSample")
    eventually(lambda: codes(server.fresh().gpus[0]) == ["UNRESPONSIVE"])
    assert eventually(lambda: server.fresh().summary.healthy_count == 3)


def links(snapshot):
    indices = {gpu.uuid: gpu.index for gpu in snapshot.gpus}
    name = lambda link: pb.LinkKind.Name(link.kind).removeprefix("LINK_KIND_")  # noqa: E731
    return [
        {indices[link.uuid]: name(link) for link in gpu.topology.links} for gpu in snapshot.gpus
    ]


def with_topology(server):
    return eventually(lambda: "topology" not in missing((s := server.fresh()).gpus[0]) and s)


def test_the_topology_has_the_visible_gpus_and_follows_a_link_fault(machine, serve):
    machine.link_between = lambda a, b: {1: NVLINK, 2: 10, 3: 40}.get(a + b, 50)
    machine.gpus[1].numa_nodes, machine.gpus[2].numa_nodes = (65,), (0, 1)
    server = serve(CUDA_VISIBLE_DEVICES="0,1,2")
    snapshot = with_topology(server)
    assert links(snapshot) == [
        {1: "NVLINK", 2: "PCIE_SWITCH"},
        {0: "NVLINK", 2: "NUMA_NODE"},
        {0: "PCIE_SWITCH", 1: "NUMA_NODE"},
    ]
    assert [gpu.topology.numa_node for gpu in snapshot.gpus[:2]] == [0, 65]
    assert missing(snapshot.gpus[2])["topology.numa_node"] == "UNSUPPORTED"
    assert machine.gpus[3].uuid not in str(snapshot)

    machine.gpus[1].nvlinks = (0,) * 18
    machine.save()
    eventually(lambda: links(server.fresh())[0].get(1) == "SYSTEM")


@pytest.mark.parametrize(
    ("fault", "field", "reason"),
    [("hang", "topology", "TIMED_OUT"), (Error.UNKNOWN, "topology.links", "FAILED")],
)
def test_a_failing_topology_call_spares_the_other_readings(machine, serve, fault, field, reason):
    machine.break_calls(fault, machine.gpus[0], f"P2PStatus/{machine.gpus[1].uuid}")
    server = serve()
    eventually(lambda: missing(server.fresh().gpus[0]).get(field) == reason)
    assert server.fresh().summary.healthy_count == 4
    assert server.client.find_fit(gpu_count=2).fits
