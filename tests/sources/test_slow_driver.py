"""A slow, stalled or crashing driver, through real pynvml, the worker and a socket."""

import json
from itertools import islice

import pytest

from gpustat_client import GpuStatsError
from gpustat_svc.agent.driver import table
from gpustat_svc.cluster.controller import verdicts
from gpustat_svc.cluster.kube.agents import AgentSettings, snapshot_status
from tests.double.machine import BUSY_GPM, GIB, Error, Mig, numbered_gpu, uuid_of
from tests.harness import codes, eventually, first, missing, refused, run
from tests.health.snapshots import HEALTHY, UNKNOWN, event_codes, finding_codes


def findings(server, code):
    return [finding for finding in server.client.config().health.findings if finding.code == code]


def doctor(machine, *options):
    """Return the exit status, the findings about the driver and health by code, and stderr."""
    machine.save()
    result = run(
        "doctor", "--json", "--host-root", machine.directory, *options, **machine.environment
    )
    config = json.loads(result.stdout)
    found = [*config["server"].get("findings", ()), *config["health"].get("findings", ())]
    return result.returncode, {finding["code"]: finding for finding in found}, result.stderr


@pytest.mark.parametrize(
    ("function", "milliseconds"), [("TotalEnergyConsumption", 100), ("RemappedRows", 300)]
)
def test_eight_gpus_stay_healthy_when_one_call_is_slow(machine, serve, function, milliseconds):
    machine.gpus = [numbered_gpu(number) for number in range(8)]
    machine.break_calls(f"queue {milliseconds}", function=function)
    server = serve()
    assert server.client.find_fit(gpu_count=8).fits
    snapshots = [server.fresh(), *islice(server.client.watch(interval=0.1), 20)]
    assert {snapshot.summary.healthy_count for snapshot in snapshots} == {8}
    assert event_codes(server) == []


def test_a_slow_sampler_is_named_by_the_server_and_by_doctor(machine, serve):
    machine.break_calls("queue 100", function="TotalEnergyConsumption")
    server = serve()
    assert "energy" in eventually(lambda: [f.subject for f in findings(server, "SAMPLER_SLOWED")])
    status, found, _stderr = doctor(machine)
    assert (status, found["SAMPLER_SLOWED"]["subject"]) == (0, "energy")


def test_a_stall_of_every_gpus_memory_is_one_outage_and_no_fault(machine, serve):
    server = serve()
    stream = server.client.watch(interval=3600)
    next(stream)
    with machine.broken("sleep 4000", function="MemoryInfo_v2"):
        stalled = first(stream, lambda snapshot: snapshot.HasField("error"))
    assert stalled.error.code == "NVML_UNRESPONSIVE"
    assert [(gpu.health.state, gpu.health.conditions) for gpu in stalled.gpus] == [
        (UNKNOWN, [])
    ] * 4
    status = snapshot_status(stalled, AgentSettings(0))
    assert verdicts.wanted_condition(status, None).status == "Unknown"
    first(stream, lambda snapshot: snapshot.summary.healthy_count == 4)
    assert [code for _index, code in event_codes(server)] == [
        "NVML_UNRESPONSIVE",
        "DRIVER_RECOVERED",
    ]


def test_serve_waits_for_a_slow_start_with_one_worker_and_says_so(machine, serve):
    machine.count_calls()
    with machine.broken("hang", function="Init"):
        server = serve()
        with pytest.raises(GpuStatsError, match="persistence mode") as caught:
            server.fresh()
        assert caught.value.code == "NVML_STARTING"
        list(islice(server.client.watch(), 6))  # A stalled worker would have a rival by now.
    assert eventually(server.fresh).summary.healthy_count == 4
    assert machine.take_calls()["Init"] == 1
    assert "SLOW_START" in finding_codes(server)
    assert "Waiting for NVML to start" in server.log


def test_doctor_waits_for_a_slow_start_and_suggests_persistence_mode(machine):
    machine.break_calls("sleep 8000", function="Init")
    status, found, stderr = doctor(machine)
    assert (status, stderr.count("Waiting for NVML to start")) == (0, 1)
    assert "persistence mode" in found["SLOW_START"]["fix"]


def test_a_sampler_that_crashes_on_one_gpu_is_left_out_only_there(machine, serve):
    for gpu in machine.gpus:
        gpu.gpm = BUSY_GPM
    machine.break_calls("crash", machine.gpus[1], "GpmSample")
    server, hiding = serve(), serve(CUDA_VISIBLE_DEVICES="0,2")

    def with_activity(server):
        return [gpu.index for gpu in server.fresh().gpus if gpu.HasField("activity")]

    eventually(lambda: with_activity(server) == [0, 2, 3])
    gpu = server.fresh().gpus[1]
    assert missing(gpu) == {"activity": "FAILED", "thermal.fan_percent": "UNSUPPORTED"}
    assert gpu.health.state == HEALTHY
    (finding,) = findings(server, "SAMPLER_CRASHED")
    assert (finding.subject, "--disable-sampler activity" in finding.fix) == ("GPU 1", True)
    eventually(lambda: with_activity(hiding) == [0, 2])
    assert findings(hiding, "SAMPLER_CRASHED") == []
    status, found, _stderr = doctor(machine)
    assert (status, found["SAMPLER_CRASHED"]["subject"]) == (0, "GPU 1")


@pytest.mark.parametrize("function", ["Handle", "ComputeProcesses", "P2PStatus/" + uuid_of(2)])
def test_no_crash_on_one_gpu_takes_the_others_away(machine, serve, function):
    machine.break_calls("crash", machine.gpus[1], function)
    server = serve()
    eventually(lambda: findings(server, "SAMPLER_CRASHED") and server.fresh())
    assert server.client.find_fit(gpu_count=3).fits


def test_a_worker_that_is_killed_is_not_taken_for_a_samplers_crash(machine, serve):
    machine.count_calls()
    with machine.broken("hang", function="PowerUsage"):
        server = serve()
        for _ in range(2):
            eventually(lambda: machine.take_calls()["PowerUsage"])
            server.workers[0].kill()
    assert all(gpu.power.draw_watts for gpu in eventually(server.fresh).gpus)


def test_disabled_samplers_make_no_call_and_their_fields_say_why(machine, serve):
    machine.count_calls()
    server = serve(GPUSTAT_DISABLE_SAMPLER="Energy topology remapped_rows")
    gpu = server.fresh().gpus[0]
    disabled = {field for field, reason in missing(gpu).items() if reason == "DISABLED"}
    assert disabled == {"power.energy_joules", "topology", "errors.remapped_rows"}
    assert (gpu.power.draw_watts, gpu.health.state) == (250, HEALTHY)
    assert server.client.find_fit(gpu_count=2).fits
    assert (
        machine.take_calls()
        .keys()
        .isdisjoint({"TotalEnergyConsumption", "P2PStatus", "RemappedRows"})
    )
    assert len(findings(server, "SAMPLER_DISABLED")) == 3


def test_disabling_a_sampler_never_makes_a_verdict_up(machine, serve):
    machine.gpus[1].enable_mig({0: Mig(uuid_of(0, "MIG"))})

    def without(*names):
        return serve(*(f"--disable-sampler={name}" for name in names))

    server = without("processes", "mig_mode")
    assert not server.fresh().gpus[0].sharing.HasField("idle")
    assert not server.client.find_fit().fits
    assert server.client.find_fit(GIB).verdicts[1].code == "MIG_ENABLED"
    server = without(*table.CAN_BE_DISABLED)
    assert {gpu.health.state for gpu in server.fresh().gpus} == {UNKNOWN}
    assert not server.client.find_fit(GIB).fits


def test_a_sampler_that_cannot_be_disabled_is_refused_with_the_choices():
    assert "'energy'" in refused("serve", "--disable-sampler", "enrgy")
    assert "no effect" in refused("serve", "--simulate", "--disable-sampler", "energy")


@pytest.mark.parametrize("function", ["Handle", "UUID"])
def test_a_gpu_that_cannot_be_identified_does_not_hold_up_the_others(machine, serve, function):
    machine.break_calls(Error.NOT_SUPPORTED, machine.gpus[1], function)
    assert [codes(gpu) for gpu in serve().fresh().gpus] == [[], ["GPU_LOST"], [], []]


def test_readings_go_on_when_a_gpu_hangs_and_then_falls_off_the_bus(machine, serve):
    server = serve()
    stream = server.client.watch(interval=3600)
    next(stream)
    machine.break_calls("hang", machine.gpus[1])
    first(stream, lambda snapshot: codes(snapshot.gpus[1]) == ["UNRESPONSIVE"])
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    machine.raise_xid(machine.gpus[1], 79)
    first(stream, lambda snapshot: codes(snapshot.gpus[1]) == ["GPU_LOST", "XID_79"])
    assert server.fresh().summary.healthy_count == 3


def test_nothing_is_idle_without_the_sampler_that_would_show_its_use(machine, serve):
    machine.add_process(machine.gpus[1], "ffmpeg", sm_percent=0)
    machine.gpus[1].utilization = (0, 0)
    server = serve("--disable-sampler=memory", "--disable-sampler=video")
    assert not server.fresh().gpus[0].sharing.HasField("idle")
    assert not server.client.find_fit().fits
    (process,) = server.fresh().gpus[1].processes
    assert (process.HasField("sm_percent"), process.HasField("idle_since_time")) == (True, False)
