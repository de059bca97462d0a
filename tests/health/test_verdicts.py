"""Each way for a GPU to be or not be healthy, through the real worker and socket."""

import re

import pytest

from gpustat_client import GpuStatsError
from tests.double.machine import GIB, Error, EventType, Mig, uuid_of
from tests.harness import codes, eventually, first, run
from tests.health import patches as health_patches
from tests.health.snapshots import (
    DEGRADED,
    HEALTHY,
    UNHEALTHY,
    UNKNOWN,
    after_readings,
    finding_codes,
    health_of,
    wait_for_codes,
    with_fatal_xid,
    xids,
)
from tests.launcher import COMMAND
from tests.sources import patches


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
        ("recovery_action", 3, UNHEALTHY, ["RECOVERY_REQUIRED"]),
        ("recovery_action", 5, DEGRADED, ["IMEX_RECOVERY"]),
        ("page_retirement_pending", 1, DEGRADED, ["PAGE_RETIREMENT_PENDING"]),
        ("repairs_pending", (1, 0), DEGRADED, ["REPAIR_PENDING"]),
        ("repairs_pending", (0, 1), DEGRADED, ["REPAIR_PENDING"]),
        ("fabric", (1, 0, 0, 0), UNHEALTHY, ["FABRIC_NOT_READY"]),
        ("fabric", (2, 999, 0, 0), UNHEALTHY, ["FABRIC_NOT_READY"]),
        ("fabric", (3, 999, 0, 0), UNHEALTHY, ["FABRIC_FAILED"]),
        ("fabric", (3, 0, 0x1A9, 3), DEGRADED, ["FABRIC_DEGRADED"]),
        ("fabric", (0, 999, 0, 0), HEALTHY, []),
        ("nvlinks", (1,) * 17 + (0,), DEGRADED, ["NVLINK_DOWN"]),
        ("nvlinks", (2,) * 18, HEALTHY, []),
        ("fan", Error.UNKNOWN, HEALTHY, []),
        ("milliwatts", Error.RESET_REQUIRED, UNHEALTHY, ["RECOVERY_REQUIRED"]),
    ]
    for answer, value, state, conditions in cases:
        good = getattr(machine.gpus[0], answer)
        setattr(machine.gpus[0], answer, value)
        machine.save()
        snapshot = server.fresh()
        assert health_of(snapshot) == (state, conditions)
        assert all(c.remedy and c.start_time.seconds for c in snapshot.gpus[0].health.conditions)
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
        ("throttle_mask", 0x20, "THERMAL_SLOWDOWN"),
        ("fabric", (2, 0, 0, 0), "FABRIC_NOT_READY"),
        ("page_retirement_pending", 1, "PAGE_RETIREMENT_PENDING"),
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
    server = serve(patch=patches.try_new_workers_quickly)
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
    snapshot = after_readings(server)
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
    machine.raise_xid(machine.gpus[0], 54)
    after = next(stream)
    assert (after.sequence, xids(after)) == (before.sequence + 1, [54])
    assert "XID_79" not in server.log


def test_xids_are_judged_by_nvidias_catalogue(machine, serve):
    machine.gpus[0].recovery_action = Error.NOT_SUPPORTED
    server = serve()
    server.fresh()
    for gpu, code in zip(machine.gpus, (140, 8, 121, 137), strict=True):
        machine.raise_xid(gpu, code)
    snapshot = eventually(lambda: xids(snapshot := server.fresh(), 3) and snapshot)
    assert [gpu.health.state for gpu in snapshot.gpus] == [UNHEALTHY, HEALTHY, HEALTHY, HEALTHY]
    assert [xids(snapshot, position) for position in range(4)] == [[140], [8], [121], [137]]


def test_the_unavailable_event_is_a_fault_and_the_recovery_event_causes_a_reading(machine, serve):
    server = serve("--interval", "1h")
    server.fresh()
    machine.raise_event(machine.gpus[0], EventType.GPU_UNAVAILABLE)
    wait_for_codes(server, ["GPU_UNAVAILABLE"])
    assert health_of(server.fresh())[0] == UNHEALTHY

    machine.gpus[1].recovery_action = 4
    machine.save()
    machine.raise_event(machine.gpus[1], EventType.RECOVERY_ACTION)
    wait_for_codes(server, ["RECOVERY_REQUIRED"], 1)


@pytest.mark.parametrize("action", [3, 5])
def test_the_end_of_an_action_that_needs_no_reset_clears_nothing(machine, serve, action):
    server = with_fatal_xid(machine, serve(), 74)
    for machine.gpus[0].recovery_action in (action, 0):
        machine.save()
        server.fresh()
    assert health_of(server.fresh()) == (UNHEALTHY, ["XID_74"])


def test_xid_109_is_the_gpus_fault_only_if_the_driver_asks_for_a_reset(machine, serve):
    server = serve()
    server.fresh()
    machine.raise_xid(machine.gpus[0], 109)
    eventually(lambda: xids(server.fresh()))
    for action, expected in (
        (0, (HEALTHY, [])),
        (1, (UNHEALTHY, ["RECOVERY_REQUIRED", "XID_109"])),
        (0, (HEALTHY, [])),
    ):
        machine.gpus[0].recovery_action = action
        machine.save()
        assert health_of(server.fresh()) == expected


def test_a_gpu_whose_health_queries_fail_is_unknown_and_gets_no_work(machine, serve):
    gpu = machine.gpus[0]
    for function in ("TotalEccErrors/1", "RemappedRows", "Field/230"):
        machine.break_calls(Error.UNKNOWN, gpu, function)
    gpu.throttle_mask = Error.UNKNOWN
    server = serve()
    snapshot = server.fresh()
    assert health_of(snapshot) == (UNKNOWN, ["HEALTH_CHECK_FAILED"])
    assert snapshot.gpus[0].memory.free_bytes
    assert not snapshot.gpus[0].sharing.idle
    with pytest.raises(GpuStatsError, match="fails its health checks"):
        server.client.lease(GIB, devices=0, wait=False).__enter__()


def test_a_link_that_goes_down_while_the_worker_is_away_is_noticed(machine, serve):
    server = serve()
    server.fresh()
    machine.gpus[0].nvlinks = (1,) * 12 + (0,) * 6
    with machine.broken("crash"):
        eventually(lambda: server.client.config().server.findings)
    assert health_of(eventually(server.fresh)) == (DEGRADED, ["NVLINK_DOWN"])


def test_links_that_are_down_by_design_are_no_fault(machine, serve):
    bridgeless, with_mig, *_others = machine.gpus
    bridgeless.nvlinks, bridgeless.fabric = (0,) * 12, Error.NOT_SUPPORTED
    server = serve(CUDA_VISIBLE_DEVICES="0,2,3")
    assert server.fresh().summary.healthy_count == 3
    with_mig.enable_mig({0: Mig(uuid_of(0, "MIG"))})
    for gpu in machine.gpus:
        gpu.nvlinks = (0,) * 12
    machine.save()
    assert server.fresh().summary.healthy_count == 3


def test_a_reset_clears_a_fault_after_the_wall_clock_has_stepped_back(machine, serve):
    server = with_fatal_xid(machine, serve(patch=health_patches.step_clock_back_on_request))
    before = server.fresh().sample_time.seconds
    server.process.send_signal(health_patches.STEP_BACK_SIGNAL)
    eventually(lambda: server.fresh().sample_time.seconds < before)
    machine.gpus[0].millijoules = 10
    machine.save()
    assert health_of(after_readings(server)) == (HEALTHY, [])


def test_show_gives_each_fault_its_time_and_remedy_and_names_an_applications_xid(machine, serve):
    server = with_fatal_xid(machine, serve())
    machine.raise_xid(machine.gpus[1], 31)
    eventually(lambda: xids(server.fresh(), 1))
    output = run("show", "--server", server.address).stdout
    time = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.search(rf"GPU 0 XID_79: .* fell off the bus. Since {time}. Reboot the node", output)
    assert re.search(rf"GPU 1 had XID 31 at {time}: .* invalid GPU memory address", output)


def test_run_names_an_xid_on_its_gpu_but_not_one_from_before(machine, serve):
    server = serve("--host-root", "/")
    server.fresh()
    machine.raise_xid(machine.gpus[0], 13)
    eventually(lambda: xids(server.fresh()))
    event = f"{machine.gpus[0].uuid} 31 {EventType.XID.value}"
    # The command raises the XID, and ends once `run` has written to their shared stderr.
    script = f"echo {event} >> $NVML_DOUBLE/xids; until [ -s /dev/stderr ]; do sleep 0.05; done"
    options = ("--server", server.address, "--devices", "0")
    result = run("run", *options, "sh", "-c", script, command=[COMMAND], **machine.environment)
    words = "A leased GPU had XID 31: an application accessed an invalid GPU memory address."
    assert (result.returncode, result.stderr) == (0, f"gpustat-svc: {words}\n")


def test_doctor_reports_each_gpus_health(machine):
    machine.gpus[1].throttle_mask = 0x20
    machine.save()
    options = ("doctor", "--host-root", machine.directory)
    assert run(*options, **machine.environment).returncode == 0

    machine.gpus[2].remapped_rows = (0, 8, 0, 1)
    machine.save()
    result = run(*options, **machine.environment)
    assert result.returncode == 1
    assert re.findall(r"GPU (\d)  +(.*)", result.stdout) == [
        ("0", "healthy"),
        ("1", "degraded (THERMAL_SLOWDOWN)"),
        ("2", "unhealthy (ROW_REMAP_FAILED)"),
        ("3", "healthy"),
    ]
    assert "  error ROW_REMAP_FAILED\n    GPU 2: A bad memory row failed" in result.stdout
    assert not machine.state_dir.exists()


@pytest.mark.parametrize("cause", ["NVML", "MIG", "gVisor"])
def test_a_note_says_when_xids_cannot_be_heard(machine, serve, tmp_path, cause):
    gpu = machine.gpus[0]
    assert finding_codes(serve()) == []
    if cause == "NVML":
        gpu.event_types = 0
    elif cause == "MIG":
        gpu.enable_mig({0: Mig(uuid_of(0, "MIG"))})
        gpu.memory = Error.NO_PERMISSION
    patch = health_patches.pretend_gvisor if cause == "gVisor" else None
    (finding,) = serve(patch=patch).client.config().health.findings
    assert (finding.code, cause in finding.message) == ("XIDS_UNHEARD", True)
    (log := tmp_path / "kmsg").touch()
    assert finding_codes(serve("--kernel-log", log, patch=patch)) == []


def test_the_advice_for_a_stall_names_pinned_memory(machine, serve):
    server = serve()
    server.fresh()
    machine.break_calls("hang")
    stalled = first(server.client.watch(), lambda snapshot: snapshot.error.code)
    assert "pinning much host memory" in stalled.error.fix
