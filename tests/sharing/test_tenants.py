"""Whose each process is, and who shares each device."""

import threading

import pytest

from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.tenants.attribution import lookup_cache
from gpustat_svc.agent.tenants.attribution.cgroups import workload_of
from gpustat_svc.agent.tenants.attribution.owners import Attributor
from gpustat_svc.agent.tenants.attribution.processes import ProcessTable
from gpustat_svc.v1.snapshot_pb2 import Gpu
from tests.clocks import GivenClock
from tests.double.machine import GIB, MIB, Error, Mig, memory, uuid_of
from tests.harness import TIMEOUT_SECONDS, eventually, run
from tests.sharing.kubelet import GPU, replicas
from tests.sharing.pods import CID, UID, run_pod

SLICE = UID.replace("-", "_")
OTHER = "11111111-2222-4333-8444-555555555555"


@pytest.mark.parametrize(
    ("text", "pod", "job"),
    [
        (f"0::/kubepods/pod{UID}/{CID}", UID, ""),
        (f"5:cpu,cpuacct:/kubepods/burstable/pod{UID}/{CID}\n1:rdma:/\n0::/", UID, ""),
        (f"0::/kubepods.slice/kubepods-pod{SLICE}.slice/crio-{CID}.scope", UID, ""),
        (f"3:pids:/system.slice/kubepods-burstable-pod{SLICE}.slice:cri-containerd:{CID}", UID, ""),
        (f"0::/kubelet.slice/kubelet-kubepods-besteffort-pod{SLICE}.slice/{CID}", UID, ""),
        (f"0::/kubepods/pod{OTHER}/{CID}/kubepods/pod{UID}/{CID}", UID, ""),
        (f"0::/../../pod{UID}/{CID}", UID, ""),
        (f"0::/kubepods/burstable/pod{'a1' * 16}/{CID}", "a1" * 16, ""),
        ("0::/system.slice/n1_slurmstepd.scope/job_812/step_0/user/task_0", "", "812"),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user", "", "sEKNKTV3WPV500"),
        ("4:memory:/slurm/uid_1000/job_77/step_batch", "", "77"),
        (f"0::/kubepods/pod{UID}/{CID}/system.slice/slurmstepd.scope/job_5", UID, "5"),
        (f"0::/../crio-{CID}.scope", "", ""),
        (f"0::/system.slice/docker-{CID}.scope", "", ""),
        ("0::/system.slice/slurmstepd.scope/system", "", ""),
        (f"0::/user.slice/user-1000.slice/kubepods-pod{SLICE}.slice", "", ""),
        (f"2:cpu:/kubepods/pod{UID}\n1:pids:/kubepods/pod{OTHER}", "", ""),
        ("", "", ""),
    ],
)
def test_the_pod_and_job_are_read_from_the_cgroup_file(text, pod, job):
    workload = workload_of(text)
    assert (workload.pod_uid, workload.slurm_job_id) == (pod, job) if pod or job else not workload


def tenants(device):
    """Return each tenant's replica count and used GiB, by its name."""
    return {
        t.workload.pod_name or t.workload.pod_uid or t.workload.slurm_job_id: (
            t.replica_count,
            t.used_bytes / GIB if t.HasField("used_bytes") else None,
        )
        for t in device.sharing.tenants
    }


def test_each_tenant_has_its_own_figure_and_the_rest_is_unattributed(machine, serve, kubelet):
    gpu = machine.gpus[0]
    gpu.memory = memory(used=15 * GIB)
    run_pod(machine, gpu, "train", UID, 3 * GIB)
    run_pod(machine, gpu, "train", UID, 5 * GIB)
    machine.add_process(gpu, cgroup="0::/system.slice/slurmstepd.scope/job_9/step_0", used=GIB)
    machine.add_process(gpu, cgroup="0::/user.slice/session-1.scope", used=6 * GIB)
    a, b, c = replicas(gpu, 3)
    kubelet.advertise(machine.gpus, 4)
    kubelet.pods["ml/train"] = [{GPU: [a, b]}, {GPU: [b], "example.com/nic": ["0"]}]
    kubelet.place("ml/starting", c)
    server = serve("--kubelet-socket", kubelet.path)
    expected = {"train": (2, 8), "starting": (1, 0), "9": (0, 1)}
    eventually(lambda: tenants(server.fresh().gpus[0]) == expected)
    shared, other = server.fresh().gpus[:2]
    assert shared.sharing.unattributed_bytes == 6 * GIB
    assert shared.sharing.available_bytes == 64 * GIB + 512 * MIB
    assert (shared.sharing.idle, other.sharing.idle, tenants(other)) == (False, True, {})
    workload = shared.processes[0].workload
    assert (workload.pod_namespace, workload.pod_name, workload.pod_uid) == ("ml", "train", UID)
    assert not shared.processes[3].HasField("workload")
    lines = [line.split() for line in run("show", "--server", server.address).stdout.splitlines()]
    assert ["0", "3", "of", "4", "6,144", "MiB", "66,048", "MiB", "unattributed"] in lines
    assert ["2", "8,192", "MiB", "pod", "ml/train"] in lines


@pytest.mark.parametrize("obstacle", ["no name", "no cgroup", "not listed", "no list", "no figure"])
def test_unattributed_use_is_not_assigned_to_the_only_tenant(machine, serve, kubelet, obstacle):
    gpu = machine.gpus[0]
    gpu.memory = memory(used=4 * GIB)
    kubelet.place("ml/only", *replicas(gpu, 1))
    if obstacle == "no name":
        run_pod(machine, gpu, "", UID, 4 * GIB)
    elif obstacle == "no cgroup":
        machine.add_process(gpu, used=4 * GIB)
    elif obstacle == "no list":
        machine.break_calls(Error.NO_PERMISSION, gpu, "ComputeProcesses")
    elif obstacle == "no figure":
        run_pod(machine, gpu, "only", UID, (1 << 64) - 1)
    server = serve("--kubelet-socket", kubelet.path)
    expected = {"only": (1, None)} | ({UID: (0, 4)} if obstacle == "no name" else {})
    eventually(lambda: tenants(server.fresh().gpus[0]) == expected)
    assert server.fresh().gpus[0].sharing.unattributed_bytes == 4 * GIB * (obstacle != "no name")


def test_renamed_and_mig_resources_have_tenants(machine, serve, kubelet):
    devices = [
        Mig(uuid_of(1, "MIG"), memory=memory(10 * GIB, 0, GIB)),
        Mig(uuid_of(2, "MIG"), (2, 0)),
    ]
    machine.gpus[1].enable_mig(dict(enumerate(devices)))
    run_pod(machine, devices[0], "small", UID, GIB)
    kubelet.place("ml/renamed", *replicas(machine.gpus[0], 1), resource=f"{GPU}.shared")
    kubelet.place("ml/small", devices[0].uuid, resource="nvidia.com/mig-1g.5gb")
    server = serve("--kubelet-socket", kubelet.path)
    eventually(lambda: tenants(server.fresh().gpus[1].mig_devices[0]) == {"small": (1, 1)})
    whole, mig_parent = server.fresh().gpus[:2]
    assert tenants(whole) == {"renamed": (1, 0)}
    assert tenants(mig_parent) == tenants(mig_parent.mig_devices[1]) == {}


def test_gke_and_dra_name_gpus_by_their_minor(machine, serve, kubelet):
    for gpu, minor in zip(machine.gpus, (1, 0, 3, 2), strict=True):
        gpu.minor_number = minor
    for number in range(4):
        kubelet.place(f"ml/pod{number}", f"nvidia0/vgpu{number}")
    kubelet.place("ml/claimer")
    kubelet.claims["ml/claimer"] = [("gpu.nvidia.com", "gpu-3"), ("gpu.example.com", "gpu-2")]
    gpus = serve("--kubelet-socket", kubelet.path).fresh().gpus
    pods = [f"pod{number}" for number in range(4)]
    assert [list(tenants(gpu)) for gpu in gpus] == [[], pods, ["claimer"], []]


def test_while_the_kubelet_is_away_a_held_gpu_is_not_called_idle(machine, serve, kubelet):
    kubelet.place("ml/train", machine.gpus[0].uuid)
    server = serve("--kubelet-socket", kubelet.path)
    assert server.fresh().gpus[0].sharing.HasField("placement_time")
    kubelet.close()
    eventually(lambda: not server.fresh().gpus[0].sharing.HasField("placement_time"))
    held, free = (gpu.sharing for gpu in server.fresh().gpus[:2])
    assert (list(held.tenants), held.HasField("idle"), free.idle) == ([], False, True)
    assert server.client.find_fit().verdicts[0].code == "USE_UNKNOWN"
    kubelet.pods.clear()
    kubelet.start()
    eventually(lambda: server.fresh().gpus[0].sharing.idle)


async def test_names_stay_while_they_are_refreshed_but_not_if_that_hangs(monkeypatch):
    may_answer = threading.Event()
    cache = lookup_cache.LookupCache(
        JobThread("test"), lambda pids: may_answer.wait() and dict.fromkeys(pids, "name"), 5
    )
    may_answer.set()
    monkeypatch.setattr(lookup_cache, "LOOKUP_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    assert await cache.get({1}, 0) == {1: "name"}
    monkeypatch.setattr(lookup_cache, "LOOKUP_TIMEOUT_SECONDS", 0)
    may_answer.clear()
    names = [(await cache.get({1}, now)).get(1) for now in (60, 65, 71)]
    may_answer.set()
    assert names == ["name", "name", None]


async def test_a_known_process_is_read_again_when_its_stat_changes_or_after_a_while(
    machine, monkeypatch
):
    monkeypatch.setattr(lookup_cache, "LOOKUP_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    root, pid, now = machine.directory, machine.add_process(machine.gpus[0], "first"), 0
    table = ProcessTable(root, Attributor(root), GivenClock(lambda: now))

    async def name_at(seconds):
        nonlocal now
        now, gpu = seconds, Gpu(processes=[{"pid": pid}])
        await table.fill([gpu], set())
        return gpu.processes[0].name

    assert await name_at(0) == "first"
    (root / f"proc/{pid}/comm").write_text("second")
    assert [await name_at(5), await name_at(60)] == ["first", "second"]
    (root / f"proc/{pid}/comm").write_text("third")
    (root / f"proc/{pid}/stat").write_text(f"{pid} (third) S 0{' 0' * 19}")
    assert [await name_at(64), await name_at(65)] == ["second", "third"]
