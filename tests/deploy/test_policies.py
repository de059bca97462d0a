"""What the admission policies do to pods on a real API server, and when the chart has them."""

import math
import re

import pytest
import yaml

from gpustat_svc.cluster.kube.gpu_objects import parse_gpu_memory
from tests.controller import kai
from tests.controller.kai import KEEP_OFF, KEPT_OFF, RESOURCE, container, outcome, pod, required
from tests.deploy.chart import render
from tests.extender.cluster import PODS
from tests.sharing.kubelet import GPU

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]

SIZE, FRACTION = {"gpu-memory": "8000"}, {"gpu-fraction": "0.25"}
IN_POOL = {"key": "pool", "operator": "In", "values": ["a"]}
ON_NODE = {"key": "metadata.name", "operator": "In", "values": ["node1"]}
ENABLED = (
    "--set=admission.enabled=true,controller.enabled=true,controller.advertiseMemory=true",
    "--set=tls.agentSecret=agent,tls.clientSecret=client",
)


@pytest.fixture(scope="module", params=[True, False], ids=["mutating", "only validating"])
def mutating(request, control_plane):
    """Whether the mutating policy is on. The pod `old` is older than the policies."""
    control_plane.call("POST", PODS, pod(SIZE, name="old"))
    with kai.policies(control_plane, mutate=request.param):
        yield request.param
    control_plane.clear()


@pytest.fixture
def admit(control_plane, mutating):
    return lambda *request: outcome(control_plane, *request)


def sidecar(limits, name="sidecar"):
    return container(limits, name, restartPolicy="Always")


def lines_to_add(message):
    return [yaml.safe_load(line) for line in re.findall("`(.*?)`", message)]


def shape(body):
    """Return the parts of a pod that the policies may change, with quantities as numbers."""
    spec = body["spec"]
    containers = spec["containers"] + spec.get("initContainers", [])
    limits = [c.get("resources", {}).get("limits", {}) for c in containers]
    return spec.get("affinity"), [kai.amounts(each) for each in limits]


def replicas(*counts):
    return [container({GPU: count}, f"c{number}") for number, count in enumerate(counts)]


NEEDS = {
    "no resources": (pod(SIZE), 8000),
    "other limits": (pod(SIZE, {"cpu": 1}), 8000),
    "only requests": (pod(SIZE, containers=[container(resources={"requests": {"cpu": 1}})]), 8000),
    "a node name": (pod(SIZE, nodeName="node1"), 8000),
    "two devices": (pod(SIZE | {"gpu-fraction-num-devices": "2"}), 16000),
    "renamed replicas": (pod(SIZE, {f"{GPU}.shared": 3}), 24000),
    "MIG replicas": (pod(SIZE, {"nvidia.com/mig-3g.40gb": 2}), 16000),
    "several containers": (pod(SIZE, containers=[container(), *replicas(1, 2)]), 24000),
    "init containers": (pod(SIZE, {GPU: 1}, initContainers=replicas(2, 1)), 16000),
    "a sidecar": (pod(SIZE, {GPU: 1}, initContainers=[sidecar({GPU: 1})]), 16000),
    "a sidecar first": (pod(SIZE, initContainers=[sidecar({GPU: 1}), *replicas(2)]), 24000),
    "a sidecar last": (pod(SIZE, initContainers=[*replicas(2), sidecar({GPU: 1})]), 16000),
}


@pytest.mark.parametrize(("body", "mib"), NEEDS.values(), ids=NEEDS)
def test_a_declared_size_must_be_requested(admit, mutating, body, mib):
    result = admit(body)
    if not mutating:
        (line,) = lines_to_add(result)
        first, *others = body["spec"]["containers"]
        limits = first.get("resources", {}).get("limits", {}) | line
        result = admit(body | {"spec": body["spec"] | {"containers": [container(limits), *others]}})
    affinity, (first, *others) = shape(body)
    assert shape(result) == (affinity, [first | {RESOURCE: mib}, *others])
    assert kai.amounts(result["spec"]["containers"][0]["resources"]["requests"])[RESOURCE] == mib
    assert shape(admit(pod(body["metadata"]["annotations"], **result["spec"]))) == shape(result)


def test_sizes_mean_what_they_do_to_the_extender(admit, mutating):
    valid = ("1", "08000", " 8000\n", "8Gi", "+8Gi", "1.5Gi", ".1Gi", "8G", "1025Ki", "900Gi")
    for text in valid:
        result = admit(pod({"gpu-memory": text}))
        limits = shape(result)[1][0] if mutating else lines_to_add(result)[0]
        assert limits == {RESOURCE: math.ceil(parse_gpu_memory(text) / 2**20)}, text
    for text in ("", "0", "-1", "8k", "8GB", "8 Gi", "0.5", "1e4", "Gi", ".Gi", "1.2.3Gi", "half"):
        assert parse_gpu_memory(text) is None
        assert f'gpu-memory is "{text}", which is not a size' in admit(pod({"gpu-memory": text}))


REFUSED = {
    "a smaller request": (pod(SIZE, {RESOURCE: 7999}), f"requests 7999. Put `{RESOURCE}: 8000`"),
    "a greater request": (pod(SIZE, {RESOURCE: 8001}), "requests 8001"),
    "a request of 0": (pod(SIZE, {RESOURCE: 0}), "requests 0"),
    "two requests": (
        pod(SIZE, {RESOURCE: 8000}, initContainers=[sidecar({RESOURCE: 8000})]),
        "requests 16000",
    ),
    "a request with a unit": (pod({}, {RESOURCE: "8Gi"}), "counts MiB"),
    "a huge size": (pod({"gpu-memory": "9" * 5000}), f'is "{"9" * 40}", which is not a size'),
    "control characters": (pod({"gpu-memory": "8\n\x1b[2J"}), 'is "8??[2J", which'),
    "no devices": (pod(SIZE | {"gpu-fraction-num-devices": "0"}), 'num-devices is "0", which'),
    "a fraction": (pod(FRACTION), f"`{RESOURCE}: <MiB>`"),
    "a fraction and a request of 0": (pod(FRACTION, {RESOURCE: 0}), "GPU fraction"),
    "a container's size": (pod({"nvidia.com/container.main.gpu-memory.request": "8Gi"}), "<MiB>"),
    "a fraction with one open term": (
        pod(
            FRACTION,
            affinity=required({"matchExpressions": [KEEP_OFF]}, {"matchFields": [ON_NODE]}),
        ),
        "GPU fraction",
    ),
}


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_mended_is_refused(admit, body, message):
    assert message in admit(body)


UNTOUCHED = {
    "no GPU": pod({"gpu-fraction-num-devices": "?"}, {"cpu": 1}),
    "nothing at all": {"metadata": {"name": "pod"}, "spec": {"containers": [container()]}},
    "zero GPUs": pod({}, {GPU: 0}),
    "another maker's GPU": pod({}, {"example.com/gpu": 1}),
    "only a request": pod({}, {GPU: 1, RESOURCE: 8000}),
    "a request in parts": pod(SIZE, {RESOURCE: 6000}, initContainers=[sidecar({RESOURCE: 2000})]),
    "an init container's request": pod(SIZE, initContainers=[container({RESOURCE: "8k"}, "init")]),
    "a fraction and a request": pod(FRACTION, {RESOURCE: 8000}),
    "a static pod": pod({"kubernetes.io/config.mirror": "x"}, {GPU: 1}, nodeName="node1"),
    **{
        f"{annotations} off shared nodes": pod(
            annotations, affinity=required({"matchExpressions": [IN_POOL, KEEP_OFF]}, {})
        )
        for annotations in (SIZE, FRACTION, {"gpu-memory": "?"})
    },
}


@pytest.mark.parametrize("body", UNTOUCHED.values(), ids=UNTOUCHED)
def test_other_pods_are_untouched(admit, body):
    assert shape(admit(body)) == shape(body)


def test_an_undeclared_mig_device_may_be_a_replica_too(admit, mutating):
    result = admit(pod({}, {"nvidia.com/mig-1g.5gb": 1}))
    if mutating:
        assert shape(result)[0] == required({"matchExpressions": [KEEP_OFF]})
    else:
        assert "declares no GPU memory" in result


def test_kais_reservation_pods_are_untouched(admit, control_plane):
    namespace = "kai-resource-reservation"
    control_plane.send("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    body = pod({"karpenter.sh/do-not-disrupt": "true"}, {GPU: 1}, nodeName="node1")
    assert shape(admit(body, "POST", f"/api/v1/namespaces/{namespace}/pods")) == shape(body)


APART = {
    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "a"}]}
}
PREFERRED = {
    "preferredDuringSchedulingIgnoredDuringExecution": [
        {"weight": 1, "preference": {"matchExpressions": [IN_POOL]}}
    ]
}
UNDECLARED = {
    "a replica": (pod({}, {GPU: 1}), KEPT_OFF),
    "a request of 0": (pod({}, {GPU: 1, RESOURCE: 0}), KEPT_OFF),
    "an init container": (pod(initContainers=replicas(1)), KEPT_OFF),
    "a node name": (pod({}, {GPU: 1}, nodeName="node1"), KEPT_OFF),
    "another affinity": (pod({}, {GPU: 1}, affinity=APART), KEPT_OFF | APART),
    "a preference": (
        pod({}, {GPU: 1}, affinity={"nodeAffinity": PREFERRED}),
        {"nodeAffinity": KEPT_OFF["nodeAffinity"] | PREFERRED},
    ),
    "its own terms": (
        pod(
            limits={GPU: 1},
            affinity=required(
                {"matchExpressions": [KEEP_OFF]},
                {"matchExpressions": [IN_POOL]},
                {},
                {"matchFields": [ON_NODE]},
            ),
        ),
        required(
            {"matchExpressions": [KEEP_OFF]},
            {"matchExpressions": [IN_POOL, KEEP_OFF]},
            {},  # This matches no node, but would match many with the expression.
            {"matchExpressions": [KEEP_OFF], "matchFields": [ON_NODE]},
        ),
    ),
}


@pytest.mark.parametrize(("body", "affinity"), UNDECLARED.values(), ids=UNDECLARED)
def test_an_undeclared_pod_must_keep_off_shared_nodes(admit, mutating, body, affinity):
    result = admit(body)
    if not mutating:
        assert {"affinity": KEPT_OFF} in lines_to_add(result)
        result = admit(body | {"spec": body["spec"] | {"affinity": affinity}})
    assert shape(result) == (affinity, shape(body)[1])


def test_a_size_cannot_be_edited_but_an_older_pod_can(admit):
    def edit(annotations):
        return admit({"metadata": {"annotations": annotations}}, "PATCH", f"{PODS}/old")

    for annotations in (
        {"gpu-memory": "1"},
        {"gpu-memory": None},
        {"gpu-fraction-num-devices": "2"},
    ):
        assert "cannot be changed" in edit(annotations)
    assert shape(edit({"received-resource-type": "Fraction"})) == (None, [{}])


def policies_in(*options):
    objects = render(*ENABLED, *options)
    return {
        kind: item for (kind, _name), item in objects.items() if kind.endswith("AdmissionPolicy")
    }


GROUP = "admissionregistration.k8s.io"
SERVES = [f"--api-versions={GROUP}/{v}/MutatingAdmissionPolicy" for v in ("v1beta1", "v1")]


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ((), None),
        (SERVES, f"{GROUP}/v1"),
        (("--set=admission.mutate=true", "--kube-version=1.35.1-gke.1"), f"{GROUP}/v1beta1"),
        (("--set=admission.mutate=true", "--kube-version=1.36.0-eks-1"), f"{GROUP}/v1"),
    ],
)
def test_the_mutating_policy_has_the_clusters_version(options, version):
    assert policies_in(*options).get("MutatingAdmissionPolicy", {}).get("apiVersion") == version


def test_values_that_an_older_release_lacks_have_their_defaults():
    absent = "--set=admission.mutate=null,admission.sharedResources=null"
    assert policies_in(*SERVES, f"{absent},admission.exemptNamespaces=null") == policies_in(*SERVES)


def test_the_policies_need_the_resource():
    with pytest.raises(AssertionError, match=r"admission.enabled needs controller.advertiseMemory"):
        render(*ENABLED, "--set=controller.advertiseMemory=false")
