"""The chart and the sidecar example, on a real kubelet and containerd."""

import json
import time

import pytest

from tests.controller.kai import RESOURCE
from tests.double import machine as double
from tests.double.machine import Error, memory
from tests.e2e.box import Box
from tests.e2e.engines import IMAGE, SCHEDULER_IMAGE
from tests.e2e.one_node_cluster import OneNodeCluster
from tests.harness import eventually

pytestmark = pytest.mark.e2e

CHART, IN_GPU = "/opt/source/deploy/helm/gpustat-svc", "--namespace=gpu"
AGENT, SCHEDULER = "daemonset/gpustat-agent", "deployment/gpustat-scheduler"
AGENT_PODS = ("pods", IN_GPU, "--selector=app.kubernetes.io/component=agent")


@pytest.fixture(scope="module")
def started(shared, images):
    with Box(shared) as box:
        box.start().machine.gpus[0].memory = memory(32_607 << 20, 520 << 20, 0)
        box.machine.save()
        yield OneNodeCluster(box, images)


@pytest.fixture
def cluster(started):
    yield started
    print(started.kubectl("get", "pods,events", "--all-namespaces"))  # Shown if the test fails.
    started.box.machine.repair()
    started.kubectl("delete", "pods", "--all", "--grace-period=1")
    uninstall(started)


def install(cluster, *values):
    options = [f"--set={value}" for value in values]
    cluster.box.run("helm", "install", "gpustat", CHART, IN_GPU, "--create-namespace", *options)


def uninstall(cluster):
    cluster.box.run("helm", "uninstall", "gpustat", IN_GPU, "--ignore-not-found")
    eventually(lambda: not cluster.items("pods", IN_GPU), 120)


def in_agent(cluster, *arguments):
    """Return the output of a command in the agent's pod, or "" while that does not run."""
    return cluster.kubectl("exec", IN_GPU, AGENT, "--", "gpustat-svc", *arguments, check=False)


def wait_for_agent(cluster):
    cluster.wait(AGENT, "jsonpath={.status.numberReady}=1", IN_GPU)


def gpu_pod(name, replicas=1, memory="8000", **spec):
    container = {"name": "main", "image": IMAGE, "command": ["sleep", "3600"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": replicas} if replicas else {}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": {"gpu-memory": memory} if memory else {}},
        "spec": {"containers": [container], **spec},
    }


def phases(cluster):
    return sorted(pod["status"]["phase"] for pod in cluster.items("pods"))


def test_four_of_five_pods_run_and_an_uninstall_leaves_nothing(cluster):
    kinds = "all,leases,secrets,configmaps,serviceaccounts,roles,rolebindings,clusterroles"
    listing = ("get", f"{kinds},clusterrolebindings", "--all-namespaces", "--output=name")
    install(cluster, "scheduler.enabled=true", f"scheduler.image={SCHEDULER_IMAGE}")
    wait_for_agent(cluster)
    cluster.wait(SCHEDULER, "condition=Available", IN_GPU)
    for number in range(5):
        cluster.create(gpu_pod(f"pod{number}", schedulerName="gpustat"))
    eventually(lambda: phases(cluster) == ["Pending", *["Running"] * 4], 180)
    eventually(lambda: "the pod needs 8000Mi" in cluster.kubectl("describe", "pods"))
    eventually(lambda: in_agent(cluster, "show").count("pod default/pod") == 4)
    assert "lease.coordination.k8s.io/gpustat" in cluster.kubectl(*listing)
    uninstall(cluster)
    eventually(lambda: "gpustat" not in cluster.kubectl(*listing))


@pytest.fixture
def memory_resource(cluster):
    """Installs the chart with the resource gpustat-svc/gpu-memory and its policies."""
    install(
        cluster, "controller.enabled=true,controller.advertiseMemory=true,admission.enabled=true"
    )
    cluster.wait("node/node1", f"jsonpath={{.status.allocatable.{RESOURCE}}}=32087")


def rejection(cluster, name, **details):
    """Create a pod on the node, and return the reason for which the kubelet fails it."""
    cluster.create(gpu_pod(name, nodeName="node1", **details))
    cluster.wait(f"pod/{name}", "jsonpath={.status.phase}=Failed")
    reason = cluster.kubectl("get", f"pod/{name}", "--output=jsonpath={.status.reason}")
    cluster.kubectl("delete", f"pod/{name}")
    return reason


@pytest.mark.usefixtures("memory_resource")
@pytest.mark.parametrize("forget_devices", [False, True])
def test_pods_that_request_gpu_memory_outlast_a_restart_of_the_kubelet(cluster, forget_devices):
    def containers():
        statuses = (pod["status"].get("containerStatuses", ()) for pod in cluster.items("pods"))
        return [(c["containerID"], c["state"]) for each in statuses for c in each]

    # KAI's pods hold no replica. The others do, and so need the kubelet's checkpoint of devices.
    for number in range(5):
        cluster.create(gpu_pod(f"pod{number}", replicas=0 if forget_devices else number % 2))
    eventually(lambda: phases(cluster) == ["Pending", *["Running"] * 4], 180)
    before = containers()
    cluster.restart_kubelet(forget_devices=forget_devices)
    # The new kubelet judges these after the running pods, and they show that it counts those.
    assert rejection(cluster, "too-many") == f"OutOf{RESOURCE}"
    assert rejection(cluster, "undeclared", memory=None) == "NodeAffinity"
    assert (phases(cluster), containers()) == (["Pending", *["Running"] * 4], before)
    running = cluster.items("pods", "--field-selector=status.phase=Running")
    for pod in running:
        cluster.kubectl("exec", pod["metadata"]["name"], "--", "true")
    cluster.kubectl("delete", "pod", running[0]["metadata"]["name"], "--grace-period=1")
    eventually(lambda: phases(cluster) == ["Running"] * 4, 180)


def test_a_fatal_xid_outlasts_the_agents_pod(cluster):
    install(cluster, "controller.enabled=true")
    wait_for_agent(cluster)
    cluster.wait("node/node1", "condition=GpuUnhealthy=False")
    machine, (before,) = cluster.box.machine, cluster.items(*AGENT_PODS)
    machine.raise_xid(machine.gpus[0], 79)
    eventually(lambda: "XID_79" in in_agent(cluster, "events"))
    cluster.kubectl("delete", *AGENT_PODS)
    assert "XID_79" in eventually(lambda: in_agent(cluster, "show"), 120)
    assert [pod["metadata"]["uid"] for pod in cluster.items(*AGENT_PODS)] != [
        before["metadata"]["uid"]
    ]
    cluster.wait("node/node1", "condition=GpuUnhealthy")
    in_agent(cluster, "clear-faults", "0")
    cluster.wait("node/node1", "condition=GpuUnhealthy=False")


def test_the_agent_gives_way_to_a_driver_upgrade(cluster):
    label = ("label", "node/node1", "--overwrite")
    cluster.kubectl(*label, "nvidia.com/gpu.deploy.client=true")
    install(cluster, "agent.gpuOperatorClient=true")
    quick = {"name": "agent", "livenessProbe": {"periodSeconds": 2}}
    patch = json.dumps({"spec": {"template": {"spec": {"containers": [quick]}}}})
    cluster.kubectl("patch", IN_GPU, AGENT, "--patch", patch)
    cluster.kubectl("rollout", "status", IN_GPU, AGENT, "--timeout=180s")

    def restarts():
        return sum(
            p["status"]["containerStatuses"][0]["restartCount"] for p in cluster.items(*AGENT_PODS)
        )

    cluster.box.machine.break_calls(Error.DRIVER_NOT_LOADED)
    time.sleep(15)  # The probe runs more than its three times meanwhile.
    assert restarts() == 0
    cluster.box.machine.break_calls(Error.LIB_RM_VERSION_MISMATCH)
    eventually(restarts, 120)
    cluster.kubectl(*label, "nvidia.com/gpu.deploy.client=paused-for-driver-upgrade")
    eventually(lambda: not cluster.items(*AGENT_PODS), 120)


@pytest.mark.parametrize(
    "values",
    [
        ("agent.placements=false", "agent.tenants=false"),
        ("agent.cdi=true", "agent.kernelLog=true", "networkPolicy.enabled=true"),
    ],
    ids=["no host access", "all host access"],
)
def test_the_agent_starts_with_other_values(cluster, values):
    install(cluster, *values, "metrics.enabled=true", "metrics.plain=true")
    wait_for_agent(cluster)
    address = cluster.items(*AGENT_PODS)[0]["status"]["podIP"]
    script = f"import urllib.request as r; print(r.urlopen('http://{address}:9400/metrics').read())"
    assert "DCGM_FI_DEV_FB_USED" in cluster.box.run("python3", "-c", script).stdout
    config = in_agent(cluster, "config")
    assert "STATE_" not in config
    assert ("/dev/kmsg" in config) == ("/var/run/cdi/nvidia.yaml" in config) == (len(values) > 2)


def test_a_nested_node_says_why_no_process_has_a_name(cluster):
    install(cluster)
    wait_for_agent(cluster)
    machine = cluster.box.machine
    machine.gpus[0].processes.append(double.Process(1))
    machine.save()
    eventually(lambda: "PROCESSES_UNIDENTIFIED" in in_agent(cluster, "config"))
    machine.gpus[0].processes.clear()


def test_the_sidecar_example_runs_and_ends_promptly(cluster):
    pod = "pod/gpustat-sidecar-example"
    cluster.kubectl("create", "--filename=/opt/source/deploy/sidecar.yaml")
    cluster.wait(pod, "condition=Ready")
    eventually(lambda: "H100" in cluster.kubectl("logs", pod, "--container=program"))
    # A program that ignored SIGTERM would keep the pod for the whole grace period.
    cluster.kubectl("delete", pod, "--grace-period=600", "--timeout=60s")
