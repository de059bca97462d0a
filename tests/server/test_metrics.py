"""/metrics, as promtool and a real Prometheus read it."""

import re
import subprocess
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpustat_client import GpuStatsError
from gpustat_svc.v1.snapshot_pb2 import Workload
from tests.cdi.host import LIB, CdiHost, mount
from tests.double.machine import BUSY_GPM, COUNTER_FIELDS, GIB, MIB, Error, Mig, memory, uuid_of
from tests.extender.control_plane import CHART
from tests.harness import HTTP, eventually, fetch, refused
from tests.pki import Pki
from tests.prometheus import running
from tests.sharing.kubelet import replicas
from tests.sharing.pods import UID, run_pod

DEV = "DCGM_FI_DEV_"
ALERTS = CHART / "alerts.yaml"


def scrape(server):
    with suppress(GpuStatsError):
        server.fresh()
    status, text = fetch(f"http://{server.http_address}/metrics")
    assert status == 200
    return text


def samples(text, name):
    """Return the value and labels of each sample of a metric."""
    # The parser would add _total to the name of a counter, so everything is read as a gauge.
    families = text_string_to_metric_families(text.replace(" counter\n", " gauge\n"))
    return [(s.value, s.labels) for family in families for s in family.samples if s.name == name]


def values(text, name, **labels):
    return [value for value, own in samples(text, name) if labels.items() <= own.items()]


def test_dcgm_metrics_have_dcgm_exporters_names_units_and_labels(machine, serve):
    gpu = machine.gpus[1]
    gpu.memory, gpu.encoder, gpu.decoder = memory(used=3 * GIB + 5), (3, 0), (4, 0)
    gpu.pcie_replays, gpu.remapped_rows, gpu.licences = 7, (5, 6, 0, 0), (0, 1)
    gpu.nvlink_kib = (1 << 40, 500_000)
    server = serve(*HTTP, "--interval", "1h", CUDA_VISIBLE_DEVICES="1", NODE_NAME='n"1\n')
    server.fresh()
    machine.raise_xid(gpu, 63)
    eventually(lambda: server.client.snapshot().gpus[0].health.recent_xids)
    eventually(lambda: 900 < values(scrape(server), f"{DEV}NVLINK_BANDWIDTH_TOTAL")[0] < 1100)
    text = scrape(server)
    types = dict(re.findall(rf"# TYPE {DEV}(\w+) (\w+)", text))
    found = {name: values(text, DEV + name) for name in types}
    assert (
        found.items()
        >= {
            name: [value]
            for name, value in {
                "SM_CLOCK": 1980,
                "MEM_CLOCK": 2619,
                "GPU_TEMP": 50,
                "MEMORY_TEMP": 55,
                "POWER_USAGE": 250,
                "TOTAL_ENERGY_CONSUMPTION": 9_000_000,
                "PCIE_REPLAY_COUNTER": 7,
                "GPU_UTIL": 40,
                "MEM_COPY_UTIL": 20,
                "ENC_UTIL": 3,
                "DEC_UTIL": 4,
                "XID_ERRORS": 63,
                "FB_FREE": 78_335,
                "FB_USED": 3072,
                "FB_RESERVED": 512,
                "VGPU_LICENSE_STATUS": 1,
                "CORRECTABLE_REMAPPED_ROWS": 5,
                "UNCORRECTABLE_REMAPPED_ROWS": 6,
                "ROW_REMAP_FAILURE": 0,
            }.items()
        }.items()
    )
    counters = {name for name, kind in types.items() if kind == "counter"}
    counted = "TOTAL|COUNTER|ROWS|VIOLATION|RETIRED"
    assert counters == {name for name in types if re.search(counted, name)} - {"FB_TOTAL"}
    assert samples(text, f"{DEV}GPU_TEMP")[0][1] == {
        "gpu": "1",
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.pci_bus_id,
        "device": "nvidia1",
        "modelName": gpu.name,
        "Hostname": 'n"1\n',
        "DCGM_FI_DRIVER_VERSION": "580.95.05",
    }
    assert samples(text, f"{DEV}XID_ERRORS")[0][1]["err_code"] == "63"
    assert uuid_of(0) not in text
    gpu.licences = (0, 0)
    machine.save()
    assert values(scrape(server), f"{DEV}VGPU_LICENSE_STATUS") == [0]


def test_unknown_values_are_omitted_and_an_outage_is_reported(machine, serve):
    machine.gpus[0].celsius = machine.gpus[0].nvlink_kib = Error.NOT_SUPPORTED
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    server = serve(*HTTP)
    server.fresh()
    text = scrape(server)
    for name in ("GPU_TEMP", "NVLINK_BANDWIDTH_TOTAL"):
        assert [labels["gpu"] for _value, labels in samples(text, DEV + name)] == ["2", "3"]
    assert not re.search(rf'{DEV}.*gpu="1"', text)
    assert values(text, "gpustat_gpu_health", state="unhealthy") == [0, 1, 0, 0]
    assert values(text, "gpustat_gpu_condition", code="GPU_LOST") == [1]
    assert 0 <= values(text, "gpustat_sample_age_seconds")[0] < 30
    machine.break_calls(Error.GPU_IS_LOST)
    text = scrape(server)
    assert DEV not in text
    assert (values(text, "gpustat_driver_up"), values(text, "gpustat_driver_error")) == ([0], [1])


@pytest.fixture
def serve_shared(machine, serve, kubelet):
    """A function that starts a server with replicas, tenants, MIG devices and faulty GPUs."""
    gpu, mig_gpu = machine.gpus[:2]
    gpu.memory = memory(used=79 * GIB)
    run_pod(machine, gpu, "train", UID, 70 * GIB)
    machine.add_process(gpu, cgroup="0::/system.slice/slurmstepd.scope/job_9", used=8 * GIB)
    kubelet.advertise([gpu], 4)
    for name, id_ in zip(("train", "idle"), replicas(gpu, 2), strict=True):
        kubelet.place(f"ml/{name}", id_)
    siblings = [Mig(uuid_of(n, "MIG"), (1, n), "H100 MIG 1c.3g.40gb") for n in range(2)]
    mig_gpu.enable_mig(dict(enumerate(siblings)))
    machine.gpus[2].throttle_mask = 0x20
    machine.gpus[3].remapped_rows = (0, 0, 0, 1)
    return lambda *options: serve(*HTTP, "--kubelet-socket", kubelet.path, *options)


def test_gpustat_metrics_for_replicas_tenants_and_leases(serve_shared, promtool):
    server = serve_shared()
    eventually(lambda: server.fresh().gpus[0].processes[0].HasField("workload"))
    with server.client.lease(GIB, devices=0, owner=Workload(slurm_job_id="9"), holder="secret"):
        text = scrape(server)
    names = ("replicas", "replicas_held", "leases", "leased_bytes", "lease_overrun_bytes")
    found = [values(text, f"gpustat_{name}", gpu="0") for name in names]
    assert found == [[4], [2], [1], [GIB], [7 * GIB]]
    assert values(text, "gpustat_available_bytes", gpu="0") == [512 * MIB]
    assert values(text, "gpustat_unattributed_bytes", gpu="0") == [GIB]
    siblings = [values(text, f"gpustat_{n}", GPU_I_ID="1") for n in ("leases", "available_bytes")]
    assert list(map(len, siblings)) == [2, 1]
    assert values(text, "gpustat_tenant_used_bytes", namespace="ml", pod="train") == [70 * GIB]
    assert values(text, "gpustat_tenant_used_bytes", slurm_job="9") == [8 * GIB]
    assert values(text, "gpustat_tenant_replicas") == [1, 1]
    assert "secret" not in text
    assert values(text, f"{DEV}FB_FREE", gpu="1", GPU_I_PROFILE="3g.40gb", GPU_I_ID="1") == [10240]
    assert len(values(text, f"{DEV}FB_FREE", gpu="1")) == 1

    check = subprocess.run(
        [promtool, "check", "metrics"], input=text, capture_output=True, text=True
    )
    # promtool may object only to the style of dcgm-exporter's names.
    style = rf"{DEV}\w+ (label names should be|counter metrics should have|metric name should not)"
    assert [line for line in check.stderr.splitlines() if not re.match(style, line)] == []


def test_a_real_prometheus_scrapes_it_over_mutual_tls_and_alerts(
    serve_shared, prometheus, tmp_path
):
    pki = Pki(tmp_path / "pki")
    server = serve_shared(*pki.mutual)
    tls = {"ca_file": pki.ca, "cert_file": pki.client.cert, "key_file": pki.client.key}
    job = {"job_name": "gpu", "scheme": "https", "tls_config": {k: str(v) for k, v in tls.items()}}
    job["static_configs"] = [{"targets": [server.http_address]}]

    def alerts():
        return {labels["alertname"] for labels, _value in query("ALERTS") or ()}

    with running(prometheus, tmp_path, [job], ALERTS) as query:
        eventually(lambda: alerts() == {"GpuUnhealthy", "GpuDegraded", "SharedGpuNearlyFull"})
        panels = {"GPU_TEMP": 50, "POWER_USAGE": 250, "SM_CLOCK": 1980, "GPU_UTIL": 40}
        for name, value in (panels | {"FB_USED": 79 * 1024}).items():
            (result,) = query(f'{DEV}{name}{{instance=~"{server.http_address}", gpu=~"0"}}')
            assert result[1] == value
        assert query(f"sum({DEV}POWER_USAGE)") == [({}, 1000)]
        server.stop()
        eventually(lambda: alerts() == {"GpuAgentDown"})


def test_a_fault_of_the_node_is_a_metric(serve):
    assert samples(scrape(serve(*HTTP, "--expect-gpus", 4)), "gpustat_node_condition") == []
    text = scrape(serve(*HTTP, "--expect-gpus", 5))
    assert values(text, "gpustat_gpu_health", state="healthy") == [1, 1, 1, 1]
    assert samples(text, "gpustat_node_condition") == [(1, {"code": "GPU_MISSING"})]


def test_cdi_findings_are_counted_by_code_while_they_last(machine, serve):
    host = CdiHost(machine)
    host.write("/etc/cdi/ignored.yml", "")
    server = serve(*HTTP)

    def count(code, level):
        return values(scrape(server), "gpustat_cdi_findings", code=code, level=level)

    eventually(lambda: count("SPEC_IGNORED", "warning") == [1])
    assert count("DRIVER_VERSION_STALE", "error") == []
    host.shared["mounts"].append(mount(f"{LIB}/libcuda.so.535.54.03"))
    host.save()
    eventually(lambda: count("DRIVER_VERSION_STALE", "error") == [1])
    host.shared["mounts"].pop()
    host.save()
    eventually(lambda: count("DRIVER_VERSION_STALE", "error") == [])


def test_the_extra_counters_and_activity_have_dcgms_units(machine, serve):
    gpu = machine.gpus[0]
    gpu.counters = {id_: id_ for id_ in COUNTER_FIELDS}
    gpu.memory, gpu.fan, gpu.throttle_mask = memory(9 * GIB, GIB, 2 * GIB), 66, 0x8004
    gpu.ecc_corrected, gpu.ecc_uncorrected, gpu.remapped_rows = 1, 2, (0, 0, 1, 0)
    gpu.performance_state, gpu.gpm = 8, BUSY_GPM
    server = serve(*HTTP, "--dcgm-host-label", "hostname", CUDA_VISIBLE_DEVICES="0", NODE_NAME="n")
    text = eventually(lambda: "DCGM_FI_PROF_" in (text := scrape(server)) and text)
    expected = {
        "DEV_FB_TOTAL": 9216,
        "DEV_FB_USED_PERCENT": 0.25,
        "DEV_FAN_SPEED": 66,
        "DEV_PSTATE": 8,
        "DEV_POWER_MGMT_LIMIT": 700,
        "DEV_ENFORCED_POWER_LIMIT": 700,
        "DEV_CLOCKS_EVENT_REASONS": 0x8004,
        "DEV_CLOCK_THROTTLE_REASONS": 0x8004,
        "DEV_POWER_VIOLATION": 74,
        "DEV_THERMAL_VIOLATION": 75,
        "DEV_ECC_SBE_VOL_TOTAL": 1,
        "DEV_ECC_DBE_VOL_TOTAL": 2,
        "DEV_ECC_SBE_AGG_TOTAL": 5,
        "DEV_ECC_DBE_AGG_TOTAL": 6,
        "DEV_RETIRED_SBE": 29,
        "DEV_RETIRED_DBE": 30,
        "DEV_RETIRED_PENDING": 0,
        "DEV_ROW_REMAP_PENDING": 1,
        "DEV_PCIE_LINK_GEN": 5,
        "DEV_PCIE_LINK_WIDTH": 16,
        "DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": 38,
        "DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": 45,
        "DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL": 52,
        "DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL": 59,
        "PROF_GR_ENGINE_ACTIVE": 0.9,
        "PROF_SM_ACTIVE": 0.8,
        "PROF_SM_OCCUPANCY": 0.3,
        "PROF_PIPE_TENSOR_ACTIVE": 0.505,
        "PROF_DRAM_ACTIVE": 0.4,
        "PROF_PCIE_TX_BYTES": 100 * MIB,
        "PROF_PCIE_RX_BYTES": 200 * MIB,
        "PROF_NVLINK_RX_BYTES": 3000 * MIB,
        "PROF_NVLINK_TX_BYTES": 4000 * MIB,
    }
    found = {name: values(text, f"DCGM_FI_{name}", hostname="n") for name in expected}
    assert found == {name: [value] for name, value in expected.items()}
    assert "Hostname" not in text


def test_metrics_can_be_plain_beside_grpc_with_mutual_tls(serve, tmp_path):
    server = serve(*HTTP, "--http-plain", *Pki(tmp_path / "pki").mutual)
    assert "gpustat_info" in fetch(f"http://{server.http_address}/metrics")[1]
    assert f"{server.http_address} (no TLS)" in server.log
    assert f"{server.address} (mutual TLS)" in server.log
    assert "without --http" in refused("serve", "--http-plain")
