"""Which NVML calls each kind of reading makes."""

import json

import pytest

from tests.capacity.holders import Holders, grant_of
from tests.double.machine import GIB, Error, Mig, memory, uuid_of
from tests.harness import HTTP, codes, eventually, fetch, first, refused, run

LISTS = {"ComputeProcesses", "GraphicsProcesses", "MPSComputeProcesses", "ProcessUtilization"}
SETTINGS = {"TotalEccErrors", "RemappedRows", "GpuFabricInfo", "ComputeMode", "FanSpeed", "MigMode"}


@pytest.fixture
def start(machine, serve):
    """Starts a server on busy GPUs, and returns it once the calls of its start are discarded."""

    def start(*options, **how):
        for gpu in machine.gpus:
            gpu.memory = memory(used=GIB)
            machine.add_process(gpu, sm_percent=10)
        machine.count_calls()
        server = serve(*options, **how)
        eventually(lambda: server.fresh().gpus[0].HasField("topology"))
        machine.take_calls()
        return server

    return start


def test_a_fast_stream_causes_only_the_calls_for_its_fields(machine, start):
    server = start("--interval", "1h")
    before = server.client.snapshot().gpus[0]
    machine.gpus[0].utilization, machine.gpus[0].celsius = (77, 20), 99
    machine.save()
    stream = server.client.watch(fields="utilization.gpu_percent", interval=0.1)
    first(stream, lambda snapshot: snapshot.gpus[0].utilization.gpu_percent == 77)
    assert machine.take_calls().keys() == {"Count", "Handle", "UtilizationRates"}
    before.utilization.gpu_percent = 77
    assert server.client.snapshot().gpus[0] == before


def test_max_age_holds_for_every_field_that_is_asked_for(machine, start):
    server = start("--interval", "1h")
    gpu = machine.gpus[0]
    gpu.milliwatts, gpu.ecc_uncorrected, gpu.compute_mode = 300_000, 1, 2
    machine.save()
    assert server.fresh(fields="power.draw_watts").gpus[0].power.draw_watts == 300
    assert machine.take_calls().keys().isdisjoint(LISTS | SETTINGS)
    assert codes(server.fresh(fields="health").gpus[0]) == ["ECC_UNCORRECTED"]
    assert server.fresh(fields="sharing.idle").gpus[0].sharing.HasField("idle")
    assert "ComputeMode" in machine.take_calls()
    server.client.snapshot(max_age=600)
    assert not machine.take_calls()


def test_a_waiter_gets_the_gpu_whose_job_has_ended_however_long_the_interval(machine, start):
    del machine.gpus[1:]
    server = start("--interval", "1h")
    with Holders(server.address) as holders:
        waiter = holders.waiting()
        machine.gpus[0].processes, machine.gpus[0].memory = [], memory()
        machine.save()
        assert grant_of(waiter).uuids == [machine.gpus[0].uuid]


def test_a_lost_gpu_is_noticed_by_a_narrow_reading_and_one_failing_call_is_not_a_loss(
    machine, start
):
    server = start("--interval", "1h")
    machine.break_calls(Error.UNKNOWN, machine.gpus[0])
    machine.break_calls("sleep 0", machine.gpus[0], "Handle")
    machine.break_calls(Error.UNKNOWN, machine.gpus[1], "UtilizationRates")
    server.fresh(fields="utilization.gpu_percent")
    lost, partly, *_others = server.client.snapshot().gpus
    assert (codes(lost), codes(partly)) == (["GPU_LOST"], [])
    assert not partly.utilization.HasField("gpu_percent")

    machine.gpus[0].ecc_corrected = 3
    machine.repair()
    server.fresh(fields="utilization.gpu_percent")
    assert server.client.snapshot().gpus[0].errors.ecc_corrected_count == 3


def test_an_xid_has_the_counters_read_at_once(machine, start):
    server = start("--interval", "1h")
    machine.gpus[0].remapped_rows = (0, 1, 1, 0)
    machine.save()
    machine.raise_xid(machine.gpus[0], 63)
    eventually(lambda: codes(server.client.snapshot().gpus[0]) == ["ROW_REMAP_PENDING"])


def test_narrow_readings_keep_the_processes_of_mig_devices(machine, start):
    machine.gpus[0].enable_mig({0: (mig := Mig(uuid_of(0, "MIG")))})
    machine.add_process(mig)
    server = start("--interval", "1h")
    before = server.client.snapshot().gpus[0]
    for fields in ("power", "memory", "processes", "activity"):
        server.fresh(fields=fields)
        assert server.client.snapshot().gpus[0] == before


def test_samplers_export_their_runs_times_and_failures(machine, start):
    machine.gpus[0].celsius = Error.UNKNOWN
    server = start(*HTTP)
    text = fetch(f"http://{server.http_address}/metrics")[1]
    values = dict(
        line.rsplit(" ", 1) for line in text.splitlines() if line.startswith("gpustat_sampler")
    )

    def total(kind, sampler):
        return float(values[f'gpustat_sampler_{kind}_total{{sampler="{sampler}"}}'])

    assert total("runs", "thermal") == 4 * total("failures", "thermal") > 0
    assert total("failures", "power") == 0 < total("seconds", "power")


def test_doctor_prints_what_each_call_costs(machine):
    machine.charge_latencies()
    calls = json.loads(run("doctor", "--timings", "--json", **machine.environment).stdout)["calls"]
    medians = [call["median_seconds"] for call in calls]
    assert medians == sorted(medians, reverse=True)
    # These need not come first, because a busy machine can delay a call that is made only once.
    listings = [call for call in calls if "RunningProcesses" in call["function"]]
    assert min(call["median_seconds"] for call in listings) >= 0.004
    fan = next(call for call in calls if call["function"] == "nvmlDeviceGetFanSpeed")
    assert fan["count"] == fan["error_count"] == 40
    machine.repair()
    assert "nvmlDeviceGetPowerUsage" in run("doctor", "--timings", **machine.environment).stdout
    machine.uninstall()
    assert "cannot be loaded" in refused("doctor", "--timings", status=3, **machine.environment)
