"""Odd answers from the driver, through real pynvml, the worker and a socket."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from gpustat_client import GpuStatsError
from gpustat_svc._base.proc import HOST_PID_NAMESPACE
from gpustat_svc.agent.driver.table import SAMPLERS
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Fabric
from tests.double.machine import FIRST_PID, GIB, MIB, Error, Mig, Process, memory, uuid_of
from tests.harness import codes, eventually, missing
from tests.launcher import COMMAND

ALL_ONES_32, ALL_ONES_64 = 2**32 - 1, 2**64 - 1
NO_FAN = {"thermal.fan_percent": "UNSUPPORTED"}
NO_GPM = {"activity": "UNSUPPORTED"}

# Each of the double's answers, and the fields that depend on it.
FIELDS = {
    "memory": ["memory"],
    "utilization": ["utilization.gpu_percent", "utilization.memory_percent"],
    "encoder": ["utilization.encoder_percent"],
    "decoder": ["utilization.decoder_percent"],
    "milliwatts": ["power.draw_watts"],
    "limit_milliwatts": ["power.limit_watts", "power.management_limit_watts"],
    "millijoules": ["power.energy_joules"],
    "celsius": ["thermal.gpu_celsius"],
    "memory_celsius": ["thermal.memory_celsius"],
    "fan": ["thermal.fan_percent"],
    "sm_mhz": ["clocks.sm_mhz"],
    "memory_mhz": ["clocks.memory_mhz"],
    "ecc_corrected": ["errors.ecc_corrected_count"],
    "ecc_uncorrected": ["errors.ecc_uncorrected_count"],
    "pcie_replays": ["errors.pcie_replay_count"],
    "nvlink_kib": ["nvlink"],
    "performance_state": ["clocks.performance_state"],
    "pcie_generation": ["pcie.generation"],
    "pcie_lanes": ["pcie.lane_count"],
    "mig_mode": ["mig_enabled"],
    "persistence_mode": ["persistence_mode"],
}


def has(gpu, path):
    parent, _, name = path.rpartition(".")
    return (getattr(gpu, parent) if parent else gpu).HasField(name)


def named(server):
    """The first GPU, once its processes have been looked up, which a reading does not wait for."""

    def gpu_with_names():
        gpu = server.fresh().gpus[0]
        return missing(gpu).get("processes.name") != "TIMED_OUT" and gpu

    return eventually(gpu_with_names)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (Error.NOT_SUPPORTED, "UNSUPPORTED"),
        (Error.NO_PERMISSION, "DENIED"),
        (Error.UNKNOWN, "FAILED"),
        (Error.TIMEOUT, "TIMED_OUT"),
    ],
)
def test_a_failed_call_makes_only_its_own_fields_missing(machine, serve, error, reason):
    gpu = machine.gpus[1]
    gpu.fan = 30
    server = serve()
    for answer, fields in FIELDS.items():
        good = getattr(gpu, answer)
        setattr(gpu, answer, error)
        machine.save()
        read = server.fresh().gpus[1]
        assert missing(read) == NO_GPM | dict.fromkeys(fields, reason)
        absent = [path for paths in FIELDS.values() for path in paths if not has(read, path)]
        assert absent == fields
        assert read.health.state == pb.HEALTH_STATE_HEALTHY
        setattr(gpu, answer, good)


def test_an_impossible_value_is_reported_as_a_failure(machine, serve):
    server = serve()
    impossible = [
        ("memory", (0, 0, 0, 0)),
        ("memory", (GIB, 0, 2 * GIB, 0)),
        ("memory", (ALL_ONES_64, 0, 0, ALL_ONES_64)),
        ("utilization", (101, ALL_ONES_32)),
        ("encoder", (ALL_ONES_32, 0)),
        ("milliwatts", ALL_ONES_32),
        ("millijoules", ALL_ONES_64),
        ("celsius", 511),
        ("memory_celsius", ALL_ONES_32),
        ("fan", 255),
        ("sm_mhz", ALL_ONES_32),
        ("ecc_uncorrected", ALL_ONES_64),
    ]
    for answer, value in impossible:
        good = getattr(machine.gpus[0], answer)
        setattr(machine.gpus[0], answer, value)
        machine.save()
        gpu = server.fresh().gpus[0]
        assert missing(gpu) == NO_FAN | NO_GPM | dict.fromkeys(FIELDS[answer], "FAILED")
        assert not any(has(gpu, path) for path in FIELDS[answer])
        setattr(machine.gpus[0], answer, good)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (Error.GPU_IS_LOST, "GPU_LOST"),
        (Error.UNKNOWN, "GPU_LOST"),
        (Error.NO_PERMISSION, "ACCESS_DENIED"),
        (Error.RESET_REQUIRED, "RECOVERY_REQUIRED"),
    ],
)
def test_a_failed_handle_lookup_does_not_affect_other_gpus(machine, serve, error, code):
    machine.break_calls(error, machine.gpus[2], "Handle")
    snapshot = serve().fresh()
    assert [(gpu.index, gpu.HasField("memory")) for gpu in snapshot.gpus] == [
        (0, True),
        (1, True),
        (2, False),
        (3, True),
    ]
    assert snapshot.gpus[2].health.state == pb.HEALTH_STATE_UNHEALTHY
    assert codes(snapshot.gpus[2]) == [code]
    assert (snapshot.summary.gpu_count, snapshot.summary.healthy_count) == (4, 3)


@pytest.mark.parametrize("field", ["name", "pci_bus_id"])
def test_text_that_is_not_utf8_is_missing(machine, serve, field):
    setattr(machine.gpus[0], field, os.fsdecode(b"\xf8\x95\xa0\x81"))
    gpu = serve().fresh().gpus[0]
    assert missing(gpu) == NO_FAN | NO_GPM | {field: "FAILED"}
    assert not gpu.HasField(field)
    assert gpu.memory.total_bytes == 80 * GIB


def test_the_drivers_reserve_is_not_counted_as_used(machine, serve):
    machine.gpus[0].memory = memory(reserved=308 * MIB)
    read = serve().fresh().gpus[0].memory
    assert (read.used_bytes, read.reserved_bytes) == (0, 308 * MIB)
    assert read.HasField("used_bytes")


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "failing"])
def test_without_memory_v2_the_reserve_is_unknown(machine, serve, absent):
    machine.gpus[0].memory = memory(reserved=308 * MIB)
    if absent:
        machine.install(without=["nvmlDeviceGetMemoryInfo_v2"])
    else:
        machine.gpus[0].memory_v2 = Error.UNKNOWN
    gpu = serve().fresh().gpus[0]
    assert gpu.memory.used_bytes == 308 * MIB
    assert not gpu.memory.HasField("reserved_bytes")
    assert missing(gpu)["memory.reserved_bytes"] == "UNSUPPORTED"


def test_an_unknown_reading_meets_no_filter_and_enters_no_sum(machine, serve):
    del machine.gpus[2:]
    machine.gpus[0].memory = machine.gpus[0].utilization = Error.NOT_SUPPORTED
    machine.gpus[1].utilization = (70, 0)
    server = serve()
    summary = server.fresh().summary
    assert (summary.gpu_count, summary.mean_utilization_percent) == (2, 70)
    assert summary.memory.total_bytes == 80 * GIB
    assert [gpu.index for gpu in server.fresh(min_free_bytes=0).gpus] == [1]
    assert [gpu.index for gpu in server.fresh(max_utilization_percent=100).gpus] == [1]
    alone = server.fresh(devices=0).summary
    assert not alone.HasField("memory")
    assert not alone.HasField("mean_utilization_percent")


def test_older_drivers_are_read_through_their_older_calls(machine, serve):
    newer = ["nvmlDeviceGetTemperatureV", "*ClocksEventReasons", "*FieldValues", "*RemappedRows"]
    machine.install(without=[*newer, "nvmlEvent*"])
    machine.gpus[0].throttle_mask = 0x4 | 0x8000
    gpu = serve().fresh().gpus[0]
    assert gpu.thermal.gpu_celsius == 50
    assert gpu.clocks.throttle_reasons == ["sw_power_cap", "0x8000"]
    assert missing(gpu) == NO_FAN | NO_GPM | dict.fromkeys(
        SAMPLERS["counters"].fields, "UNSUPPORTED"
    ) | {
        "errors.remapped_rows": "UNSUPPORTED",
        "errors.recovery_action": "UNSUPPORTED",
        "nvlink": "UNSUPPORTED",
        "thermal.memory_celsius": "UNSUPPORTED",
        "health.recent_xids": "UNSUPPORTED",
    }
    assert gpu.nvlink_up_count == 18


def test_the_fabric_is_read_in_the_newest_form_that_the_driver_has(machine, serve):
    answers = [(3, 0, 0x1AA, 1), (3, 0, 0xAA), (3, 0), (0, 999, 0, 0)]
    for gpu, answer in zip(machine.gpus, answers, strict=True):
        gpu.fabric = answer
    gpus = serve().fresh().gpus
    assert [gpu.fabric for gpu in gpus[:3]] == [
        Fabric(state=3, status=0, health_mask=0x1AA, health_summary=1),
        Fabric(state=3, status=0, health_mask=0xAA),
        Fabric(state=3, status=0),
    ]
    assert not gpus[3].HasField("fabric")
    assert missing(gpus[3]) == NO_FAN | NO_GPM | {"fabric": "UNSUPPORTED"}


def test_nvlinks_count_as_up_unless_they_are_inactive(machine, serve):
    hopper, ampere, linkless, old_linkless = machine.gpus
    hopper.nvlinks = (1, 2, 3, 0)
    ampere.nvlinks, ampere.nvlink_field = (1, 1, 0), Error.NOT_SUPPORTED
    linkless.nvlinks, old_linkless.nvlinks = (), Error.NOT_SUPPORTED
    gpus = serve().fresh().gpus
    assert [gpu.nvlink_up_count for gpu in gpus[:3]] == [3, 2, 0]
    assert missing(gpus[3]) == NO_FAN | NO_GPM | {"nvlink_up_count": "UNSUPPORTED"}


def test_an_unprivileged_mig_parent_still_yields_its_devices(machine, serve):
    gpu = machine.gpus[0]
    slots = {0: Mig(uuid_of(0, "MIG"), (2, 0)), 3: Mig(uuid_of(3, "MIG"), (9, 0))}
    gpu.enable_mig(slots)
    gpu.memory = Error.NO_PERMISSION
    pid = machine.add_process(slots[3])
    machine.break_calls(Error.NO_PERMISSION, gpu, "ComputeProcesses")
    read = serve().fresh().gpus[0]
    assert missing(read)["memory"] == "DENIED"
    assert "processes" not in missing(read)
    assert [(d.uuid, d.profile, d.gpu_instance_id) for d in read.mig_devices] == [
        (slots[0].uuid, "1g.10gb", 2),
        (slots[3].uuid, "1g.10gb", 9),
    ]
    assert read.mig_devices[1].memory.total_bytes == 10 * GIB
    assert [(p.pid, p.mig_uuid) for p in read.processes] == [(pid, slots[3].uuid)]


@pytest.mark.parametrize(
    "variant", [{}, {"without": ["*Processes_v3"]}, {"wide_entries": True}], ids=str
)
def test_the_three_process_lists_are_merged(machine, serve, variant):
    machine.install(**variant)
    gpu = machine.gpus[0]
    pids = [
        machine.add_process(gpu, used=1 * GIB, sm_percent=35),
        machine.add_process(gpu, used=2 * GIB, lists=("Compute", "Graphics")),
        machine.add_process(gpu, used=3 * GIB, lists=("Graphics",)),
        machine.add_process(gpu, used=4 * GIB, lists=("MPSCompute",)),
        machine.add_process(gpu, used=ALL_ONES_64),
    ]
    read = serve().fresh().gpus[0]
    assert [(p.pid, p.used_bytes // GIB, p.sm_percent) for p in read.processes] == list(
        zip(pids, [1, 2, 3, 4, 0], [35, 0, 0, 0, 0], strict=True)
    )
    assert not read.processes[-1].HasField("used_bytes")
    assert missing(read)["processes.used_bytes"] == "UNSUPPORTED"


def test_a_long_process_list_is_complete(machine, serve):
    machine.gpus[0].processes = [Process(FIRST_PID + number) for number in range(150)]
    assert len(serve().fresh().gpus[0].processes) == 150


def test_without_any_process_call_the_list_is_missing(machine, serve):
    machine.install(without=["*RunningProcesses*"])
    machine.add_process(machine.gpus[0])
    assert missing(serve().fresh().gpus[0]) == NO_FAN | NO_GPM | {"processes": "UNSUPPORTED"}


def test_processes_are_named_from_the_host_root(machine, serve):
    (machine.directory / "etc").mkdir()
    (machine.directory / "etc/passwd").write_text("# users\ntraining:x:1000:1000::/:/bin/sh\n")
    gpu = machine.gpus[0]
    machine.add_process(gpu, "vllm", uid=1000)
    machine.add_process(gpu, os.fsdecode(b"caf\xe9"), uid=4242)
    gpu.processes.append(Process(FIRST_PID + 99, used=3 * GIB))
    read = named(serve())
    assert [(p.name, p.user) for p in read.processes[:2]] == [
        ("vllm", "training"),
        ("caf\ufffd", "4242"),
    ]
    assert read.processes[2] == pb.Process(pid=FIRST_PID + 99, used_bytes=3 * GIB)
    assert missing(read)["processes.name"] == "FAILED"


def test_a_real_process_is_named_only_in_the_hosts_pid_namespace(machine, serve):
    machine.gpus[0].processes.append(Process(os.getpid()))
    process = named(serve("--host-root", "/")).processes[0]
    on_host = Path("/proc/self/ns/pid").stat().st_ino == HOST_PID_NAMESPACE
    assert process.name == (Path("/proc/self/comm").read_text().strip() if on_host else "")


def test_in_a_pid_namespace_an_ambiguous_pid_gets_no_name(machine, serve):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("This user cannot make a PID namespace.")
    machine.gpus[0].processes.append(Process(1))  # In there, the server itself.
    server = serve("--host-root", "/", command=[*unshare, COMMAND])
    try:
        gpu = named(server)
        findings = server.client.config().time_slicing.findings
    finally:
        server.stop(signal.SIGKILL)  # unshare passes no other signal on.
    assert "PROCESSES_UNIDENTIFIED" in [finding.code for finding in findings]
    assert gpu.processes[0].pid == 1
    assert not gpu.processes[0].HasField("name")
    assert missing(gpu)["processes.name"] == "UNSUPPORTED"


@pytest.mark.parametrize("per_gpu", [False, True], ids=["every call", "every GPU's calls"])
def test_when_every_call_fails_the_old_figures_are_not_served(machine, serve, per_gpu):
    server = serve()
    assert server.fresh().gpus[0].HasField("memory")
    for gpu in machine.gpus if per_gpu else [None]:
        machine.break_calls(Error.UNKNOWN, gpu)
    for max_age in (0, None, 3600):
        with pytest.raises(GpuStatsError) as caught:
            server.client.snapshot(max_age=max_age)
        assert caught.value.code == ("NO_GPU_READABLE" if per_gpu else "NVML_FAILED")
    streamed = next(server.client.watch())
    assert [gpu.uuid for gpu in streamed.gpus] == [gpu.uuid for gpu in machine.gpus]
    assert not any(gpu.HasField("memory") for gpu in streamed.gpus)


def test_no_samples_at_all_mean_zero_only_on_a_gpu_that_is_not_busy(machine, serve):
    for gpu, percent in zip(machine.gpus, (100, 0), strict=False):
        gpu.utilization = (percent, 0)
        machine.add_process(gpu)
    busy, quiet, *_others = serve().fresh().gpus
    assert not busy.processes[0].HasField("sm_percent")
    assert missing(busy)["processes.sm_percent"] == "UNSUPPORTED"
    assert (quiet.processes[0].HasField("sm_percent"), quiet.processes[0].sm_percent) == (True, 0)
