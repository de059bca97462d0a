"""Compares snapshots with nvidia-smi, and the `cuda` visibility rule with CUDA, on a real GPU.

These tests change nothing on the GPU. It should be idle or under a steady load.
"""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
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
# A clock or a throttle reason can change and change back between two runs of nvidia-smi, so a
# comparison is made up to this many times.
ATTEMPTS = 3
# These are read from /proc, which lacks the host's PIDs that some drivers report in a container.
FIELDS_FROM_PROC = ("processes.name", "processes.user", "processes.start_time")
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


@pytest.fixture(autouse=True, scope="module")
def require_gpu():
    if not shutil.which("nvidia-smi"):
        pytest.exit(
            "These tests need an NVIDIA GPU, and nvidia-smi is not installed.", returncode=1
        )
    result = subprocess.run(["nvidia-smi", "-q", "-x"], capture_output=True, text=True)
    if result.returncode:
        cause = (result.stdout + result.stderr).strip()
        pytest.exit(f"These tests need an NVIDIA GPU, and nvidia-smi failed: {cause}", returncode=1)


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


def settled(server):
    """Return the first new snapshot that has GPUs, and no field that is TIMED_OUT.

    That reason is no verdict on a server that has just started. The driver may take seconds to wake
    the GPUs, `activity` needs a second sample, and the topology and process names may come late.
    """

    def read():
        snapshot = server.fresh()
        is_late = any("TIMED_OUT" in missing(gpu).values() for gpu in snapshot.gpus)
        return bool(snapshot.gpus) and not is_late and snapshot

    return eventually(read)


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


def compare_with_nvidia_smi(server):
    """Return the served and the reported value wherever they disagree, by GPU index and path."""
    before, snapshot, after = capture(), settled(server), capture()
    assert snapshot.driver_version == after.findtext("driver_version")
    disagreements = {}
    for gpu, *elements in zip(
        snapshot.gpus, before.iterfind("gpu"), after.iterfind("gpu"), strict=True
    ):
        reports = [smi.reported(element) for element in elements]
        values = smi.served(gpu)
        if reasons := values["clocks.throttle_reasons"]:
            # NVML defines reasons, such as `reliability`, for which nvidia-smi has no tag.
            tagged = {element.tag.partition("_reason_")[2] for element in elements[1].iter()}
            values["clocks.throttle_reasons"] = reasons & tagged
        for path, served in values.items():
            if not agrees(path, served, *(report[path] for report in reports)):
                disagreements[gpu.index, path] = (served, reports[1][path])
    return disagreements


def test_a_snapshot_agrees_with_nvidia_smi(tmp_path):
    with real_server(tmp_path) as server:
        settled(server)
        for _ in range(ATTEMPTS):
            if not (disagreements := compare_with_nvidia_smi(server)):
                break
    assert disagreements == {}


def test_every_reading_works_or_is_unsupported_or_denied(tmp_path):
    """This covers the readings that nvidia-smi's XML lacks, such as the NVLink counters."""
    with real_server(tmp_path) as server:
        gpus = settled(server).gpus
    for gpu, element in zip(gpus, capture().iterfind("gpu"), strict=True):
        reasons = missing(gpu)
        if not all(Path(f"/proc/{process.pid}").exists() for process in gpu.processes):
            reasons = {
                field: why for field, why in reasons.items() if field not in FIELDS_FROM_PROC
            }
        assert set(reasons.values()) <= {"UNSUPPORTED", "DENIED"}, reasons
        assert (gpu.fabric.state == 3) == (element.findtext("fabric/state") == "Completed")
        if gpu.power.HasField("management_limit_watts"):
            assert gpu.power.management_limit_watts >= gpu.power.limit_watts
    links = subprocess.run(["nvidia-smi", "nvlink", "-s"], capture_output=True, text=True).stdout
    assert sum(gpu.nvlink_up_count for gpu in gpus) == len(re.findall("GB/s|sleep", links))


def excuses_for_no_activity(gpu, element):
    """Return the reasons for which a healthy GPU may lack `activity`, given its <gpu> element."""
    major = int(gpu.compute_capability.partition(".")[0])
    if major < 9:
        return {"UNSUPPORTED"}
    # Only the data center's Hopper and Blackwell GPUs are sure to have GPM. A GeForce card, a
    # system on a chip or a vGPU guest may be as new and still lack it.
    is_vgpu = element.findtext("gpu_virtualization_mode/virtualization_mode") == "VGPU"
    return {"DENIED"} if major <= 10 and not is_vgpu else {"DENIED", "UNSUPPORTED"}


def test_activity_is_there_from_hopper_on_and_agrees_with_utilization(tmp_path):
    with real_server(tmp_path) as server:
        gpus = settled(server).gpus
    for gpu, element in zip(gpus, capture().iterfind("gpu"), strict=True):
        # A GPU in MIG mode has no activity of its own, but each of its MIG devices has.
        devices = gpu.mig_devices if gpu.mig_enabled else [gpu]
        path = "mig_devices.activity" if gpu.mig_enabled else "activity"
        if not all(device.HasField("activity") for device in devices):
            assert missing(gpu)[path] in excuses_for_no_activity(gpu, element)
        elif not gpu.mig_enabled and gpu.utilization.HasField("gpu_percent"):
            assert abs(gpu.activity.graphics_percent - gpu.utilization.gpu_percent) <= 15


def test_the_topology_agrees_with_nvidia_smi(tmp_path):
    kinds = {"NV": "NVLINK", "PIX": "PCIE_SWITCH", "PXB": "PCIE_SWITCHES", "PHB": "HOST_BRIDGE"}
    kinds |= {"NODE": "NUMA_NODE", "SYS": "SYSTEM"}
    matrix = subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    rows = [line.split()[1:] for line in matrix.splitlines() if re.match(r"GPU\d", line)]
    with real_server(tmp_path) as server:
        gpus = settled(server).gpus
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
        # A driver that is slow to start is an outage at first, during which no GPU is visible.
        eventually(lambda: not server.fresh().HasField("error"))
        ids = server.client.config().gpu_filtering.visible_gpu_ids
    assert [uuids[index] for index in ids] == json.loads(seen)
