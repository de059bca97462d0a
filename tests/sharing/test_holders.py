"""Which devices count as held, under each way of handing GPUs to pods."""

import pytest

from tests.double.machine import GIB, MIB, Mig, memory, uuid_of
from tests.harness import eventually
from tests.sharing import patches
from tests.sharing.kubelet import GPU
from tests.sharing.samples import CONFIG

DRA = "gpu.nvidia.com"
EXCLUSIVE_PROCESS = 3


@pytest.fixture
def start(serve, kubelet):
    return lambda *options, **variables: serve(
        "--kubelet-socket", kubelet.path, *options, patch=patches.poll_sources_quickly, **variables
    )


def idle(devices):
    """Return whether each device is idle, or None where that is unknown."""
    return [d.sharing.idle if d.sharing.HasField("idle") else None for d in devices]


def unplaced(server):
    findings = server.client.config().time_slicing.findings
    return [finding.subject for finding in findings if finding.code == "PLACEMENT_UNKNOWN"]


def claim(kubelet, pod, *names):
    kubelet.pods[pod], kubelet.claims[pod] = [{}], [(DRA, name) for name in names]


@pytest.mark.parametrize("evidence", ["process name", "plugin config", None])
def test_a_gpu_shared_by_mps_has_its_free_memory_available(machine, serve, tmp_path, evidence):
    gpu = machine.gpus[0]
    gpu.compute_mode, gpu.memory = EXCLUSIVE_PROCESS, memory(32 * GIB, 0, 30 * MIB)
    machine.add_process(
        gpu, "nvidia-cuda-mps" if evidence == "process name" else "x", used=30 * MIB
    )
    strategy = "mps" if evidence == "plugin config" else "timeSlicing"
    (config := tmp_path / "config").write_text(CONFIG.replace("timeSlicing", strategy))
    server = serve("--device-plugin-config", config)
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    assert server.fresh().gpus[0].sharing.available_bytes == (
        32 * GIB - 30 * MIB if evidence else 0
    )
    if evidence:
        with server.client.lease(GIB, devices=0, wait=False):
            assert server.client.find_fit(GIB, devices=0).fits


def test_hamis_ids_are_replicas(machine, kubelet, start):
    ids = [f"{gpu.uuid}-{number}" for gpu in machine.gpus for number in range(10)]
    kubelet.allocatable[GPU] = ids
    kubelet.place("ml/train", ids[3])
    server = start()
    gpus = server.fresh().gpus
    assert idle(gpus) == [False, True, True, True]
    assert [gpu.sharing.replica_count for gpu in gpus] == [10] * 4
    assert gpus[0].sharing.tenants[0].workload.pod_name == "train"
    assert [gpu.index for gpu in server.fresh(devices=ids[13]).gpus] == [1]


@pytest.mark.parametrize("id_", ["vgpu-7", uuid_of(9)])
def test_an_id_that_names_no_known_device_makes_use_unknown(machine, kubelet, start, id_):
    kubelet.advertise(machine.gpus[:2], 1)
    kubelet.advertise(machine.gpus[2:3], 4, f"{GPU}.shared")
    kubelet.place("ml/train", id_)
    kubelet.place("ml/net", "0000:3b:00.1", resource="nvidia.com/hostdev")
    server = start()
    assert idle(server.fresh().gpus) == [None, None, True, None]
    assert unplaced(server) == [id_]
    assert server.client.find_fit(devices=0).verdicts[0].code == "USE_UNKNOWN"
    assert server.client.find_fit(GIB, devices=0).fits
    del kubelet.pods["ml/train"]
    eventually(lambda: idle(server.fresh().gpus) == [True] * 4)
    assert unplaced(server) == []


def test_the_pod_of_a_hidden_gpu_is_not_an_unknown_one(machine, kubelet, start):
    kubelet.place("ml/train", machine.gpus[1].uuid)
    server = start(CUDA_VISIBLE_DEVICES="0")
    assert (idle(server.fresh().gpus), unplaced(server)) == ([True], [])
    del machine.gpus[1:]
    server = start(NVIDIA_VISIBLE_DEVICES=machine.gpus[0].uuid)
    assert (idle(server.fresh().gpus), unplaced(server)) == ([True], [])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu-0-mig-1g10gb-19-0", [False, True, True, True]),
        ("gpu-0-mig-1g10gb-me-20-1", [True, False, True, True]),
        ("gpu-0-mig-2g20gb-14-2", [True, True, None, None]),
        ("gpu-0-mig-19-0-1", [None] * 4),
    ],
)
def test_a_dra_claim_holds_the_mig_device_of_its_profile(machine, kubelet, start, name, expected):
    profiles = enumerate(("1g.10gb", "1g.10gb+me", "2g.20gb", "2g.20gb"))
    machine.gpus[0].enable_mig(
        {n: Mig(uuid_of(n, "MIG"), (n, 0), f"NVIDIA H100 MIG {profile}") for n, profile in profiles}
    )
    claim(kubelet, "ml/train", name)
    server = start()
    first, *others = server.fresh().gpus
    assert (idle(first.mig_devices), idle(others)) == (expected, [True] * 3)
    assert unplaced(server) == [f"{DRA}/{name}"] * (None in expected)


def test_the_claims_of_monitoring_pods_can_be_ignored(machine, kubelet, start):
    for pod in ("gpu-operator/nvidia-dcgm-exporter-dra-x7k2p", "x/nvidia-dra-validator-9qz4d"):
        claim(kubelet, pod, *(f"gpu-{minor}" for minor in range(4)))
    claim(kubelet, "ops/agent-b8w6n", "gpu-1")
    kubelet.place("ops/agent-with-a-replica", machine.gpus[2].uuid)
    assert idle(start().fresh().gpus) == [True, False, False, True]
    assert idle(start("--ignore-pod", "ops/agent-*").fresh().gpus) == [True, True, False, True]
