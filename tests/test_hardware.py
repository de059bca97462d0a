"""Compares snapshots with nvidia-smi, and the `cuda` visibility rule with CUDA, on a real GPU.

These tests change nothing on the GPU. It should be idle or under a steady load.
"""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from gpustat_svc.v1.snapshot_pb2 import LinkKind
from tests import smi
from tests.harness import TIMEOUT_SECONDS, Server, environment, eventually, missing

pytestmark = pytest.mark.gpu

# How far a value may be outside the range that nvidia-smi reported just before and after it, by the
# prefix of its path. All other values must be equal.
TOLERANCES = {"memory": 8, "utilization": 15, "power.draw": 30, "thermal": 3}
TOLERANCES |= {"clocks.sm_mhz": 200, "clocks.memory_mhz": 200}
# This program prints the UUIDs of the GPUs that CUDA finds.
PRINT_CUDA_DEVICES = """
import ctypes, json, uuid
cuda, count, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
if cuda.cuInit(0) == 0:
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == 0
    assert cuda.cuDeviceGetUuid(raw, device) == 0  # For a MIG device, this is its GPU's UUID.
    found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
print(json.dumps(list(dict.fromkeys(found))))
"""


@pytest.fixture(autouse=True)
def require_gpu():
    if not shutil.which("nvidia-smi"):
        pytest.exit(
            "These tests need an NVIDIA GPU, and nvidia-smi is not installed.", returncode=1
        )


@contextmanager
def real_server(tmp_path, *arguments, **variables):
    server = Server(tmp_path / "log", *arguments, **variables)
    try:
        yield server
    finally:
        assert server.stop() == 0


def capture():
    """Return the parsed output of `nvidia-smi -q -x`."""
    return ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x"]))


def agrees(path, served, before, after):
    """Return whether a served value matches what nvidia-smi reported before and after it."""
    if None in (served, before, after):
        return served in (before, after)
    if isinstance(served, tuple):
        return all(agrees(path, *part) for part in zip(served, before, after, strict=True))
    if path == "mig_devices":
        return served.keys() == after.keys() and all(
            agrees("memory", served[key], before[key], after[key]) for key in served
        )
    if path in ("processes", "clocks.throttle_reasons"):
        return set(before) & set(after) <= set(served) <= set(before) | set(after)
    tolerance = next((size for prefix, size in TOLERANCES.items() if path.startswith(prefix)), None)
    if tolerance is None:
        return served in (before, after)
    return min(before, after) - tolerance <= served <= max(before, after) + tolerance


def test_a_snapshot_agrees_with_nvidia_smi(tmp_path):
    with real_server(tmp_path) as server:
        server.fresh()
        before, snapshot, after = capture(), server.fresh(), capture()
    assert snapshot.driver_version == after.findtext("driver_version")
    disagreements = {}
    for gpu, *elements in zip(
        snapshot.gpus, before.iterfind("gpu"), after.iterfind("gpu"), strict=True
    ):
        reports = [smi.reported(element) for element in elements]
        for path, served in smi.served(gpu).items():
            if not agrees(path, served, *(report[path] for report in reports)):
                disagreements[gpu.index, path] = (served, reports[1][path])
    assert disagreements == {}


def test_every_reading_works_or_is_unsupported_or_denied(tmp_path):
    """This covers the readings that nvidia-smi's XML lacks, such as the NVLink counters."""
    with real_server(tmp_path) as server:
        gpus = server.fresh().gpus
    for gpu, element in zip(gpus, capture().iterfind("gpu"), strict=True):
        assert set(missing(gpu).values()) <= {"UNSUPPORTED", "DENIED"}, missing(gpu)
        assert (gpu.fabric.state == 3) == (element.findtext("fabric/state") == "Completed")
        if gpu.power.HasField("management_limit_watts"):
            assert gpu.power.management_limit_watts >= gpu.power.limit_watts
    links = subprocess.run(["nvidia-smi", "nvlink", "-s"], capture_output=True, text=True).stdout
    assert sum(gpu.nvlink_up_count for gpu in gpus) == len(re.findall("GB/s|sleep", links))


def test_activity_is_there_from_hopper_on_and_agrees_with_utilization(tmp_path):
    def has_verdict(gpu):
        devices = gpu.mig_devices or [gpu]
        return all(d.HasField("activity") for d in devices) or "activity" in str(missing(gpu))

    with real_server(tmp_path) as server:
        gpus = eventually(lambda: all(map(has_verdict, gpus := server.fresh().gpus)) and gpus)
    for gpu in gpus:
        if gpu.HasField("activity"):
            assert abs(gpu.activity.graphics_percent - gpu.utilization.gpu_percent) <= 15
        elif not gpu.mig_devices:
            is_old = float(gpu.compute_capability) < 9
            assert missing(gpu)["activity"] == ("UNSUPPORTED" if is_old else "DENIED")


def test_the_topology_agrees_with_nvidia_smi(tmp_path):
    kinds = {"NV": "NVLINK", "PIX": "PCIE_SWITCH", "PXB": "PCIE_SWITCHES", "PHB": "HOST_BRIDGE"}
    kinds |= {"NODE": "NUMA_NODE", "SYS": "SYSTEM"}
    matrix = subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    rows = [line.split()[1:] for line in matrix.splitlines() if re.match(r"GPU\d", line)]
    with real_server(tmp_path) as server:
        gpus = eventually(lambda: (gpus := server.fresh().gpus)[0].HasField("topology") and gpus)
    for gpu, row in zip(gpus, rows, strict=True):
        served = {link.uuid: LinkKind.Name(link.kind) for link in gpu.topology.links}
        assert served == {
            other.uuid: f"LINK_KIND_{kinds[cell.rstrip('0123456789')]}"
            for other, cell in zip(gpus, row, strict=False)  # The row goes on with NICs and CPUs.
            if cell != "X"
        }


@pytest.mark.parametrize(
    "template",
    [
        *("0", "", "-1", "abc", "0,abc", "abc,0", "0,0", "0,99", "99,0", "0 1", "1,0", " 0", "0,"),
        *(",0", "0gpu", "+0", "-0"),
        *("{uuid}", "{uuid:.12}", "{uuid},0", "0,{uuid}", "{uuid},{uuid}"),
        *("{upper}", "gpu-{bare}", " {uuid}"),
    ],
)
def test_the_cuda_rule_agrees_with_cuda(tmp_path, template):
    uuids = [element.findtext("uuid") for element in capture().iterfind("gpu")]
    value = template.format(uuid=uuids[0], upper=uuids[0].upper(), bare=uuids[0][4:])
    variables = {"CUDA_VISIBLE_DEVICES": value, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [sys.executable, "-c", PRINT_CUDA_DEVICES]
    seen = subprocess.check_output(command, env=environment(**variables), timeout=TIMEOUT_SECONDS)
    with real_server(tmp_path, "--visibility-rule", "cuda", **variables) as server:
        ids = server.client.config().gpu_filtering.visible_gpu_ids
    assert [uuids[index] for index in ids] == json.loads(seen)
