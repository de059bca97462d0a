import pytest

from gpustat_svc.telemetry.health import FATAL_XIDS, SECOND_NS, GpuHistory
from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.double.machine import Error
from tests.harness import codes, eventually, first
from tests.sources import patches

HEALTHY, DEGRADED = pb.HEALTH_STATE_HEALTHY, pb.HEALTH_STATE_DEGRADED
UNHEALTHY = pb.HEALTH_STATE_UNHEALTHY


def health_of(snapshot, position=0):
    return snapshot.gpus[position].health.state, codes(snapshot.gpus[position])


def xids(snapshot, position=0):
    return [xid.code for xid in snapshot.gpus[position].health.recent_xids]


def test_each_condition_comes_and_goes_with_its_cause(machine, serve):
    server = serve()
    cases = [
        ("throttle_mask", 0x20, DEGRADED, ["THERMAL_SLOWDOWN"]),
        ("throttle_mask", 0x48, DEGRADED, ["THERMAL_SLOWDOWN"]),
        ("throttle_mask", 0x88, DEGRADED, ["POWER_BRAKE"]),
        ("throttle_mask", 0x05, HEALTHY, []),
        ("ecc_corrected", 9, HEALTHY, []),
        ("ecc_uncorrected", 1, DEGRADED, ["ECC_UNCORRECTED"]),
        ("remapped_rows", (1, 1, 1, 0), DEGRADED, ["ROW_REMAP_PENDING"]),
        ("remapped_rows", (0, 8, 0, 1), UNHEALTHY, ["ROW_REMAP_FAILED"]),
        ("recovery_action", 2, UNHEALTHY, ["RECOVERY_REQUIRED"]),
        ("milliwatts", Error.RESET_REQUIRED, UNHEALTHY, ["RECOVERY_REQUIRED"]),
    ]
    for answer, value, state, conditions in cases:
        good = getattr(machine.gpus[0], answer)
        setattr(machine.gpus[0], answer, value)
        machine.save()
        assert health_of(server.fresh()) == (state, conditions)
        setattr(machine.gpus[0], answer, good)
        machine.save()
        assert health_of(server.fresh()) == (HEALTHY, [])


@pytest.mark.parametrize(
    ("answer", "value", "code"),
    [
        ("remapped_rows", (0, 8, 0, 1), "ROW_REMAP_FAILED"),
        ("remapped_rows", (0, 1, 1, 0), "ROW_REMAP_PENDING"),
        ("ecc_uncorrected", 3, "ECC_UNCORRECTED"),
        ("recovery_action", 1, "RECOVERY_REQUIRED"),
    ],
)
def test_a_fault_stays_while_the_call_that_reports_it_fails(machine, serve, answer, value, code):
    setattr(machine.gpus[0], answer, value)
    server = serve()
    before = server.fresh()
    setattr(machine.gpus[0], answer, Error.UNKNOWN)
    machine.save()
    assert server.fresh().gpus[0].health == before.gpus[0].health
    assert codes(before.gpus[0]) == [code]


@pytest.mark.parametrize(
    ("error", "code"), [(Error.TIMEOUT, "UNRESPONSIVE"), (Error.NO_PERMISSION, "ACCESS_DENIED")]
)
def test_a_gpu_that_reports_only_its_uuid_is_unhealthy(machine, serve, error, code):
    machine.break_calls(error, machine.gpus[0])
    for function in ("Handle", "UUID"):
        machine.break_calls("sleep 0", machine.gpus[0], function)
    assert health_of(serve().fresh()) == (UNHEALTHY, [code])


def test_a_different_error_from_the_same_call_is_not_taken_for_a_reset(machine, serve):
    server = serve()
    server.fresh()
    machine.raise_xid(machine.gpus[0], 79)
    eventually(lambda: xids(server.fresh()))
    for error in (Error.RESET_REQUIRED, Error.UNKNOWN):
        machine.break_calls(error, machine.gpus[0], "FanSpeed")
        assert "XID_79" in codes(server.fresh().gpus[0])


@pytest.mark.parametrize("fault", ["hang", Error.GPU_IS_LOST], ids=["hung", "lost"])
def test_an_xid_is_received_during_a_long_outage(machine, serve, fault):
    del machine.gpus[1:]
    server = serve(patch=patches.replace_hung_workers_at_once)
    stream = server.client.watch()
    next(stream)
    seen = set()
    with machine.broken(fault, machine.gpus[0]):
        eventually(lambda: seen.update(server.workers) or len(seen) >= 3)
        machine.raise_xid(machine.gpus[0], 79)
        first(stream, lambda snapshot: xids(snapshot) == [79])
    assert health_of(eventually(server.fresh)) == (UNHEALTHY, ["XID_79"])
    eventually(lambda: len(server.workers) == 1)


def test_a_fatal_xid_is_sent_at_once_and_takes_the_gpu_out_of_filters(machine, serve):
    server = serve("--interval", "1h")
    everything = server.client.watch(interval=3600)
    healthy = server.client.watch(interval=3600, healthy_only=True, changes_only=True)
    before = next(everything)
    next(healthy)

    machine.raise_xid(machine.gpus[0], 79)
    after = next(everything)
    assert health_of(after) == (UNHEALTHY, ["XID_79"])
    assert (after.sequence, after.sample_time) == (before.sequence + 1, before.sample_time)
    assert [gpu.index for gpu in next(healthy).gpus] == [1, 2, 3]


@pytest.mark.parametrize("everywhere", [False, True], ids=["one GPU hangs", "every call hangs"])
def test_an_xid_arrives_during_a_hang(machine, serve, everywhere):
    server = serve()
    stream = server.client.watch(interval=3600)
    next(stream)
    machine.break_calls("hang", None if everywhere else machine.gpus[0])
    first(stream, lambda s: not s.gpus[0].HasField("memory"))
    machine.raise_xid(machine.gpus[0], 119)
    assert health_of(first(stream, lambda s: "XID_119" in codes(s.gpus[0])))[0] == UNHEALTHY


@pytest.mark.parametrize("sign", ["energy", "recovery action"])
def test_a_fatal_xid_outlives_the_worker_and_clears_at_a_reset(machine, serve, sign):
    gpu = machine.gpus[0]
    server = serve()
    server.fresh()
    machine.raise_xid(gpu, 48)
    eventually(lambda: xids(server.fresh()) == [48])
    (worker,) = server.workers
    worker.kill()
    gpu.millijoules += 5000
    machine.save()
    assert health_of(eventually(server.fresh)) == (UNHEALTHY, ["XID_48"])
    assert server.workers != [worker]

    if sign == "energy":
        gpu.millijoules = 10
    else:
        gpu.recovery_action = 1
        machine.save()
        assert health_of(server.fresh()) == (UNHEALTHY, ["RECOVERY_REQUIRED", "XID_48"])
        gpu.recovery_action = 0
    machine.save()
    snapshot = server.fresh()
    assert (health_of(snapshot), xids(snapshot)) == ((HEALTHY, []), [48])


def test_which_xids_are_fatal_is_a_setting(machine, serve):
    server = serve("--fatal-xids", "13,94")
    server.fresh()
    for gpu, code in zip(machine.gpus, (13, 31, 79, 94), strict=True):
        machine.raise_xid(gpu, code)
    snapshot = eventually(lambda: xids(snapshot := server.fresh(), 3) and snapshot)
    assert [gpu.health.state for gpu in snapshot.gpus] == [UNHEALTHY, HEALTHY, DEGRADED, UNHEALTHY]
    assert xids(snapshot, 1) == [31]


def test_an_xid_on_a_hidden_gpu_is_neither_published_nor_logged(machine, serve):
    server = serve("--interval", "1h", CUDA_VISIBLE_DEVICES="0")
    stream = server.client.watch()
    before = next(stream)
    machine.raise_xid(machine.gpus[1], 79)
    machine.raise_xid(machine.gpus[0], 63)
    after = next(stream)
    assert (after.sequence, xids(after)) == (before.sequence + 1, [63])
    assert "XID_79" not in server.log


def add_xid(health, code, seconds):
    xid = pb.Xid(code=code)
    xid.event_time.FromSeconds(seconds)
    return health.add_xid(xid)


def state_at(health, seconds):
    health.add_reading(pb.Gpu(), seconds * SECOND_NS)
    return health.health().state


def test_other_xids_degrade_for_ten_minutes_after_the_last():
    health = GpuHistory(FATAL_XIDS)
    add_xid(health, 94, 0)
    add_xid(health, 94, 100)
    assert [state_at(health, seconds) for seconds in (101, 699, 700)] == [
        DEGRADED,
        DEGRADED,
        HEALTHY,
    ]


def test_time_alone_never_clears_a_fatal_xid():
    health = GpuHistory(FATAL_XIDS)
    add_xid(health, 79, 0)
    assert state_at(health, 365 * 86400) == UNHEALTHY


def test_repeats_of_one_xid_count_once_a_second():
    health = GpuHistory(FATAL_XIDS)
    assert [add_xid(health, 31, second) for second in (0, 0, 0, 1, 1)] == [
        True,
        False,
        False,
        True,
        False,
    ]
