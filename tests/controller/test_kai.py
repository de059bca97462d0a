"""GPU memory as a resource: the default scheduler, the chart's policies, agents and a controller.

KAI cannot be run here, so the default scheduler binds pods that are shaped as KAI's are.
"""

import re
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from tests.controller import kai
from tests.controller.kai import RESOURCE
from tests.controller.patches import react_quickly
from tests.deploy.chart import render
from tests.extender.cluster import PODS, RESERVED_MIB, TOTAL_MIB
from tests.extender.control_plane import CHART
from tests.harness import eventually
from tests.sharing.kubelet import GPU

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]

SIZE = TOTAL_MIB - RESERVED_MIB
FULL = f"Insufficient {RESOURCE}"
MANUAL = (CHART.parents[2] / "docs/gpu-memory.md").read_text()


@pytest.fixture(scope="module", autouse=True)
def default_scheduler(control_plane):
    with ExitStack() as cleanup:
        control_plane.start_stock("kube-scheduler", cleanup)
        yield


@pytest.fixture(scope="class", params=[True, False], ids=["mutating", "only validating"])
def mutating(request, control_plane):
    with kai.policies(control_plane, mutate=request.param):
        yield request.param


@pytest.fixture
def add_pods(cluster, mutating):
    """A function that creates pods at once. They state what no policy would add for them."""

    def add(count, mib=8000, limits=None):
        limits = (limits or {}) | ({} if mutating else {RESOURCE: mib})
        pods = [kai.pod({"gpu-memory": str(mib)}, limits, f"pod{n}") for n in range(count)]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda pod: cluster.plane.call("POST", PODS, pod), pods))

    return add


def start_controller(cluster, *amounts):
    """Start the controller, and wait until the nodes advertise these amounts."""

    def advertised():
        nodes = cluster.plane.call("GET", "/api/v1/nodes")["items"]
        return tuple(kai.amounts(node["status"]["allocatable"]).get(RESOURCE) for node in nodes)

    cluster.start_controller("--advertise-memory", patch=react_quickly)
    eventually(lambda: advertised() == amounts)


def test_older_pods_are_counted_by_their_annotations(cluster):
    node = cluster.add_node()
    for name, annotations in (("size", {"gpu-memory": "8000"}), ("half", {"gpu-fraction": "0.5"})):
        cluster.plane.call("POST", PODS, kai.pod(annotations, name=name, nodeName=node.name))
    start_controller(cluster, SIZE // 2 - 8000)
    with kai.policies(cluster.plane, mutate=True):
        for number in range(4):
            cluster.plane.call("POST", PODS, kai.pod({"gpu-memory": "8000"}, name=f"pod{number}"))
        cluster.wait_for(2 + 1, message=FULL)
        cluster.delete_pod("half")
        cluster.wait_for(1 + 3, message=FULL)


class TestUnderThePolicies:
    """These tests share each installation of the policies."""

    def test_four_are_bound_and_the_fifth_starts_when_one_ends(self, cluster, add_pods):
        cluster.add_node()
        start_controller(cluster, SIZE)
        add_pods(5)
        bound, (fifth,) = cluster.wait_for(4, message=FULL)
        cluster.set_status(bound.popitem()[0], phase="Succeeded")
        assert fifth in cluster.wait_for(5)[0]

    def test_four_of_twenty_are_bound_until_there_is_another_node(self, cluster, add_pods):
        cluster.add_node()
        start_controller(cluster, SIZE)
        add_pods(20)
        cluster.wait_for(4, message=FULL)
        cluster.add_node()
        assert Counter(cluster.wait_for(8, message=FULL)[0].values()) == {"node1": 4, "node2": 4}

    def test_two_time_sliced_gpus_take_only_what_fits_on_one(self, cluster, add_pods):
        cluster.add_node(2)
        start_controller(cluster, SIZE)
        add_pods(3, 20_000, {GPU: 1})  # The kubelet could give any two of these the same GPU.
        cluster.wait_for(1, message=FULL)

    def test_a_node_without_sharing_takes_whole_gpu_pods_as_before(self, cluster, mutating):
        cluster.add_node()
        whole = cluster.add_node(2, 1)
        start_controller(cluster, SIZE, None)
        spec = {} if mutating else {"affinity": kai.KEPT_OFF}
        for number in range(3):
            cluster.plane.call("POST", PODS, kai.pod({}, {GPU: 1}, f"pod{number}", **spec))
        bound, _waiting = cluster.wait_for(2, message=f"1 Insufficient {GPU}")
        assert set(bound.values()) == {whole.name}

    def test_the_manuals_pods_are_bound(self, cluster, mutating):
        cluster.add_node()
        start_controller(cluster, SIZE)
        for text in re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL):
            pod = yaml.safe_load(re.sub(".*policy can add this.*", "", text) if mutating else text)
            pod["spec"].pop("schedulerName", None)
            (container,) = cluster.plane.call("POST", PODS, pod)["spec"]["containers"]
            assert kai.amounts(container["resources"]["requests"])[RESOURCE] == 8000
        cluster.wait_for(2)


def test_the_manuals_command_turns_on_the_resource_and_the_policies():
    (command,) = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    objects = render(*shlex.split(command.partition("--reuse-values \\")[2]))
    assert "--advertise-memory" in str(objects["Deployment", "gpustat-controller"])
    assert "ValidatingAdmissionPolicyBinding" in {kind for kind, _name in objects}
