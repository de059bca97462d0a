"""What Pods and Nodes say of GPUs: their resources and the gpu-memory annotation."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gpustat_svc._base.text import quoted
from gpustat_svc.cluster.kube.objects import (
    MAX_QUANTITY,
    Json,
    internal_ip,
    parse_quantity,
    parse_time,
)
from gpustat_svc.model.resources import GPU_RESOURCE

ANNOTATION = "gpu-memory"
# The field selector for pods that may still hold GPUs, including those that are terminating.
UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"
BOUND_PODS = {"fieldSelector": f"spec.nodeName!=,{UNFINISHED_PODS}"}


class GpuPod(NamedTuple):
    """The fields of a Pod that decide whether the extender lets it onto a node."""

    uid: str
    namespace: str
    name: str
    node: str  # Empty until the pod is bound.
    # How many of each GPU resource it requests, shared or not. Empty for a finished pod.
    replicas: Mapping[str, int]
    memory: int | None  # Bytes for each replica, from the annotation or else from the default.
    invalid_annotation: str  # The annotation in quotes, if it is present but is not a size.
    start_time: float | None
    priority: int
    # The last scheduling attempt ended in an error, after which the scheduler preempts nothing.
    scheduler_error: bool
    nominated: bool  # The scheduler is preempting other pods for this one.


class GpuNode(NamedTuple):
    """The fields of a Node that the extender uses. Each mapping has only nonzero GPU resources."""

    name: str
    address: str
    allocatable: Mapping[str, int]
    capacity: Mapping[str, int]  # Unlike `allocatable`, this counts unhealthy devices too.
    # Physical devices according to the `<resource>.count` labels, by resource without `.shared`.
    label_counts: Mapping[str, int]


def parse_pod(pod: Json, default_memory: int | None) -> GpuPod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    annotation = (metadata.get("annotations") or {}).get(ANNOTATION)
    memory = None if annotation is None else parse_gpu_memory(annotation)
    conditions = status.get("conditions") or ()
    return GpuPod(
        uid=metadata.get("uid", ""),
        namespace=metadata.get("namespace", ""),
        name=metadata.get("name", ""),
        node=spec.get("nodeName", ""),
        replicas={} if status.get("phase") in ("Succeeded", "Failed") else pod_requests(spec),
        memory=memory or default_memory,
        invalid_annotation="" if annotation is None or memory else quoted(annotation),
        start_time=parse_time(status.get("startTime")),
        priority=spec.get("priority") or 0,
        scheduler_error=any(c.get("reason") == "SchedulerError" for c in conditions),
        nominated=bool(status.get("nominatedNodeName")),
    )


def parse_node(node: Json) -> GpuNode:
    status, labels = node.get("status") or {}, node["metadata"].get("labels") or {}
    counts = {k.removesuffix(".count"): v for k, v in labels.items() if k.endswith(".count")}
    return GpuNode(
        name=node["metadata"]["name"],
        address=internal_ip(node),
        allocatable=_gpu_resources(status.get("allocatable") or {}),
        capacity=_gpu_resources(status.get("capacity") or {}),
        label_counts=_gpu_resources(counts),
    )


def parse_gpu_memory(text: str) -> int | None:
    """Return the bytes that a gpu-memory annotation declares, or None if it is not a size.

    A bare number is in MiB, as in KAI Scheduler. Less than 1 MiB, such as `8k`, is a mistake.
    """
    text = text.strip()
    if text.isdecimal():
        text += "Mi"
    size = parse_quantity(text) if text[-1:].isalpha() else None
    return size if size and size >= 1 << 20 else None


def pod_requests(spec: Json, also: str = "") -> dict[str, int]:
    """Return the most that a pod holds at one time of each GPU resource, and of `also`.

    Later containers reuse the devices of an ordinary init container, but a sidecar keeps its own.
    """
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        # For Counters, | takes the maximum.
        peak |= sidecars + (requests := _container_requests(container, also))
        if container.get("restartPolicy") == "Always":
            sidecars += requests
    running = (_container_requests(container, also) for container in spec.get("containers") or ())
    return dict(peak | sum(running, sidecars))


def _container_requests(container: Json, also: str) -> Counter[str]:
    resources = container.get("resources") or {}
    amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
    # An unreadable request counts as huge. As zero, it would let the pod bypass admission.
    return Counter(_gpu_resources(amounts, also, if_invalid=MAX_QUANTITY))


def _gpu_resources(amounts: Json, also: str = "", if_invalid: int = 0) -> dict[str, int]:
    """Return the nonzero counts of the GPU resources in a resource list, and that of `also`."""
    names = (name for name in amounts if name == also or GPU_RESOURCE.fullmatch(name))
    parsed = {name: parse_quantity(str(amounts[name])) for name in names}
    counts = {name: if_invalid if count is None else count for name, count in parsed.items()}
    return {name: count for name, count in counts.items() if count}
