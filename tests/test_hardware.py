"""On a real GPU: the service against nvidia-smi, and the `cuda` rule against CUDA. Only reads."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from tests import smi
from tests.harness import TIMEOUT_SECONDS, Server, environment

pytestmark = pytest.mark.gpu

# How far a figure may be outside what nvidia-smi gave just before and after. Others must be equal.
# Run it on a GPU that is idle or under a steady load.
LEEWAY = {"memory": 8, "utilization": 15, "power.draw": 30, "thermal": 3, "clocks": 200}
CUDA_DEVICES = """
import ctypes, json, uuid
cuda, count, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
if cuda.cuInit(0) == 0:
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == 0
    assert cuda.cuDeviceGetUuid(raw, device) == 0  # Of a MIG device, this version gives the GPU's.
    found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
print(json.dumps(list(dict.fromkeys(found))))
"""


@pytest.fixture(autouse=True)
def hardware():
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
    return ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x"]))


def agrees(path, served, before, after):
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
    leeway = next((size for prefix, size in LEEWAY.items() if path.startswith(prefix)), None)
    if leeway is None:
        return served in (before, after)
    return min(before, after) - leeway <= served <= max(before, after) + leeway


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


@pytest.mark.parametrize(
    "template",
    [
        *("0", "", "-1", "abc", "0,abc", "abc,0", "0,0", "0,99", "99,0", "0 1", "1,0", " 0", "0,"),
        *(
            ",0",
            "0gpu",
            "+0",
            "-0",
            "{uuid}",
            "{uuid:.12}",
            "{uuid},0",
            "0,{uuid}",
            "{uuid},{uuid}",
        ),
        *("{upper}", "gpu-{bare}", " {uuid}"),
    ],
)
def test_the_cuda_rule_agrees_with_cuda(tmp_path, template):
    uuids = [element.findtext("uuid") for element in capture().iterfind("gpu")]
    value = template.format(uuid=uuids[0], upper=uuids[0].upper(), bare=uuids[0][4:])
    variables = {"CUDA_VISIBLE_DEVICES": value, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [sys.executable, "-c", CUDA_DEVICES]
    seen = subprocess.check_output(command, env=environment(**variables), timeout=TIMEOUT_SECONDS)
    with real_server(tmp_path, "--visibility-rule", "cuda", **variables) as server:
        ids = server.client.config().gpu_filtering.visible_gpu_ids
    assert [uuids[index] for index in ids] == json.loads(seen)
