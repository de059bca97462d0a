"""Filters, fields and bad requests, through the raw stubs."""

import grpc
import pytest

from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.snapshot_pb2 import Gpu
from tests.double.machine import GIB
from tests.harness import TIMEOUT_SECONDS, channel_to

INVALID, NOT_FOUND = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND


@pytest.fixture
def channel(simulated):
    with channel_to(simulated.address) as channel:
        yield channel


def failure(call):
    """Return the status, code and message with which a call fails."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    error = caught.value
    return error.code(), dict(error.trailing_metadata()).get("gpustat-code"), error.details()


def indices(snapshot):
    return [gpu.index for gpu in snapshot.gpus]


def test_every_way_to_name_a_device(simulated):
    gpus = simulated.client.snapshot().gpus
    uuid, bus = gpus[4].uuid, gpus[4].pci_bus_id
    for name in ("4", " 4 ", uuid, uuid[:10], uuid.upper(), bus, bus[4:].lower(), bus[9:]):
        assert indices(simulated.client.snapshot(devices=[name])) == [4]
    assert indices(simulated.client.snapshot(devices=[5, uuid, 4, 0])) == [0, 4, 5]


def test_all_conditions_must_hold_and_the_summary_covers_what_is_listed(simulated):
    get = simulated.client.snapshot
    assert indices(get(healthy_only=True)) == [0, 1, 2, 3, 4, 5, 7]
    assert indices(get(min_free_bytes=70 * GIB)) == [4, 5]
    snapshot = get(devices=[0, 4, 6, 7], max_utilization_percent=50, fields="name")
    assert indices(snapshot) == [4]
    assert (snapshot.summary.gpu_count, snapshot.summary.memory.used_bytes) == (1, 0)
    assert snapshot.summary.memory.free_bytes > 70 * GIB


def test_min_free_bytes_applies_to_each_mig_device(simulated):
    (gpu,) = simulated.client.snapshot(devices=7, min_free_bytes=12 * GIB).gpus
    assert [device.profile for device in gpu.mig_devices] == ["3g.40gb", "2g.20gb"]
    assert gpu.memory.free_bytes > 30 * GIB
    assert not simulated.client.snapshot(devices=7, min_free_bytes=30 * GIB).gpus


def test_fields_select_within_lists_and_leave_unset_fields_unset(simulated):
    fields = ["processes.pid", "utilization.gpu_percent", "mig_devices.memory.total_bytes"]
    (whole,) = simulated.client.snapshot(devices=7).gpus
    (part,) = simulated.client.snapshot(devices=7, fields=fields).gpus
    assert part == Gpu(
        index=7,
        uuid=whole.uuid,
        processes=[{"pid": process.pid} for process in whole.processes],
        mig_devices=[{"memory": {"total_bytes": d.memory.total_bytes}} for d in whole.mig_devices],
    )


def test_the_simulated_node_is_marked_changing_and_consistent(simulated):
    before, after = simulated.fresh(), simulated.fresh()
    assert before.simulated
    assert simulated.client.config().server.simulated
    assert after.sequence > before.sequence
    assert after.gpus[0].power.energy_joules > before.gpus[0].power.energy_joules
    for memory in (m.memory for gpu in after.gpus for m in (gpu, *gpu.mig_devices)):
        assert memory.total_bytes == memory.reserved_bytes + memory.used_bytes + memory.free_bytes
        assert memory.free_bytes >= 0


@pytest.mark.parametrize(
    ("fields", "status", "code", "message"),
    [
        ({"filter": {"devices": ["8"]}}, NOT_FOUND, "DEVICE_NOT_FOUND", "filter.devices: '8'"),
        ({"filter": {"devices": ["0", "-1"]}}, NOT_FOUND, "DEVICE_NOT_FOUND", "Give an index"),
        ({"filter": {"devices": ["é\n" * 9999]}}, NOT_FOUND, "DEVICE_NOT_FOUND", r"'é\né"),
        ({"filter": {"devices": ["\U000e0001" * 999]}}, NOT_FOUND, "DEVICE_NOT_FOUND", r"\U000e"),
        ({"filter": {"devices": [""]}}, INVALID, "BAD_REQUEST", "is empty"),
        ({"filter": {"devices": ["0"] * 257}}, INVALID, "BAD_REQUEST", "the limit is 256"),
        ({"filter": {"min_free_bytes": -1}}, INVALID, "BAD_REQUEST", "min_free_bytes is -1"),
        ({"filter": {"max_utilization_percent": 101}}, INVALID, "BAD_REQUEST", "percent is 101"),
        ({"fields": ["memory.free"]}, INVALID, "BAD_REQUEST", "Gpu.memory has: total_bytes"),
        ({"fields": ["uuid.x"]}, INVALID, "BAD_REQUEST", "fields: 'uuid.x'"),
        ({"fields": [""]}, INVALID, "BAD_REQUEST", "fields: ''"),
    ],
)
def test_get_and_watch_name_the_invalid_field(channel, fields, status, code, message):
    stub = GpuStatsStub(channel)
    unary = failure(lambda: stub.GetSnapshot(pb.GetSnapshotRequest(**fields), TIMEOUT_SECONDS))
    stream = failure(
        lambda: next(stub.WatchSnapshots(pb.WatchSnapshotsRequest(**fields), TIMEOUT_SECONDS))
    )
    assert unary == stream
    assert unary[:2] == (status, code)
    assert message in unary[2]


def test_an_ambiguous_prefix_is_refused(serve):
    with channel_to(serve().address) as channel:
        request = pb.GetSnapshotRequest(filter={"devices": ["GPU-a"]})
        refusal = failure(lambda: GpuStatsStub(channel).GetSnapshot(request, TIMEOUT_SECONDS))
    assert refusal[:2] == (INVALID, "DEVICE_AMBIGUOUS")


@pytest.mark.parametrize(
    ("interval", "shown"),
    [({}, "0s"), ({"nanos": 99_000_000}, "0.099s"), ({"seconds": 3601}, "3601s")],
)
def test_an_interval_out_of_range_is_refused(channel, interval, shown):
    request = pb.WatchSnapshotsRequest(interval=interval)
    assert failure(
        lambda: next(GpuStatsStub(channel).WatchSnapshots(request, TIMEOUT_SECONDS))
    ) == (
        INVALID,
        "BAD_REQUEST",
        f"interval is {shown}; it must be from 0.1s to 3600s.",
    )


def test_max_age_may_be_huge_but_not_negative(channel):
    def get(seconds):
        request = pb.GetSnapshotRequest(max_age={"seconds": seconds})
        return GpuStatsStub(channel).GetSnapshot(request, TIMEOUT_SECONDS)

    assert len(get(2**63 - 1).snapshot.gpus) == 8
    assert failure(lambda: get(-1))[2] == "max_age is -1s; it cannot be negative."


@pytest.mark.parametrize("method", ["GetSnapshot", "WatchSnapshots", "GetConfig"])
def test_a_request_that_cannot_be_decoded_is_refused(channel, method):
    call = channel.unary_stream(f"/gpustat_svc.v1.GpuStats/{method}")
    assert failure(lambda: next(call(b"\xff\xff", TIMEOUT_SECONDS))) == (
        INVALID,
        "BAD_REQUEST",
        f"The request is not a valid {method}Request.",
    )


def test_a_request_over_a_mebibyte_is_refused(channel):
    request = pb.GetSnapshotRequest(fields=["x" * (1 << 20)])
    status, _code, details = failure(
        lambda: GpuStatsStub(channel).GetSnapshot(request, TIMEOUT_SECONDS)
    )
    assert status == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "1048576" in details
