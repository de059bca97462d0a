"""What matters here of Kubernetes' Pods and Nodes."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from gpustat_svc.text import quoted

ANNOTATION = "gpu-memory"
MIB = 1 << 20
MAX_QUANTITY = 2**63 - 1

Json = Mapping[str, Any]

_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu(\.shared)?|mig-.+)")
_QUANTITY = re.compile(
    r"\+?((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?)(|[numkMGTPE]|[KMGTPE]i)"
)
_FACTORS = {p.strip(): Decimal(1000) ** power for power, p in enumerate("num kMGTPE", start=-3)}
_FACTORS |= {f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", start=1)}


class GpuPod(NamedTuple):
    uid: str
    namespace: str
    name: str
    node: str  # Empty until it is bound.
    replicas: Mapping[str, int]  # Of each GPU resource. Empty once it has finished.
    memory: int | None  # For each replica. None if it declares none that can be used.
    malformed: str  # Its annotation, quoted, if that is no size.
    start_time: float | None
    priority: int
    erred: bool  # The scheduler's last try ended in an error.
    nominated: bool  # Other pods are being evicted for it.


class GpuNode(NamedTuple):
    name: str
    address: str
    allocatable: Mapping[str, int]  # Of each GPU resource that it has.
    capacity: Mapping[str, int]  # With the unhealthy devices too.
    # How many physical devices its labels give each resource, by its name without `.shared`.
    labelled: Mapping[str, int]


def parse_pod(pod: Json, default_memory: int | None) -> GpuPod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    declared = (metadata.get("annotations") or {}).get(ANNOTATION)
    memory = None if declared is None else parse_gpu_memory(declared)
    started = status.get("startTime")
    return GpuPod(
        uid=metadata.get("uid", ""),
        namespace=metadata.get("namespace", ""),
        name=metadata.get("name", ""),
        node=spec.get("nodeName", ""),
        replicas={} if status.get("phase") in ("Succeeded", "Failed") else _replicas(spec),
        memory=memory or default_memory,
        malformed="" if declared is None or memory else quoted(declared),
        start_time=started and datetime.fromisoformat(started.replace("Z", "+00:00")).timestamp(),
        priority=spec.get("priority") or 0,
        erred=any(c.get("reason") == "SchedulerError" for c in status.get("conditions") or ()),
        nominated=bool(status.get("nominatedNodeName")),
    )


def parse_node(node: Json) -> GpuNode:
    status, labels = node.get("status") or {}, node["metadata"].get("labels") or {}
    addresses = (a["address"] for a in status.get("addresses") or () if a["type"] == "InternalIP")
    counts = {k.removesuffix(".count"): v for k, v in labels.items() if k.endswith(".count")}
    return GpuNode(
        name=node["metadata"]["name"],
        address=next(addresses, ""),
        allocatable=_gpu_resources(status.get("allocatable") or {}),
        capacity=_gpu_resources(status.get("capacity") or {}),
        labelled=_gpu_resources(counts),
    )


def parse_gpu_memory(text: str) -> int | None:
    """A bare number is MiB, as for KAI. Less than 1 MiB is surely a slip, such as `8k`."""
    text = text.strip()
    if text.isdecimal():
        text += "Mi"
    size = parse_quantity(text) if text[-1:].isalpha() else None
    return size if size and size >= MIB else None


def parse_quantity(text: str) -> int | None:
    """The API server rewrites even counts: 8000 comes back as `8k`. But it keeps `+1`."""
    match = _QUANTITY.fullmatch(text)
    return math.ceil(Decimal(match[1]).min(MAX_QUANTITY) * _FACTORS[match[2]]) if match else None


def _replicas(spec: Json) -> dict[str, int]:
    """The most that it holds at once. An init container hands its devices on, unless it stays."""
    lasting: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        peak |= lasting + _requests(container)
        if container.get("restartPolicy") == "Always":
            lasting += _requests(container)
    return dict(peak | sum(map(_requests, spec.get("containers") or ()), lasting))


def _requests(container: Json) -> Counter[str]:
    resources = container.get("resources") or {}
    amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
    return Counter(_gpu_resources(amounts, unreadable=MAX_QUANTITY))  # Never taken for no GPU.


def _gpu_resources(amounts: Json, unreadable: int = 0) -> dict[str, int]:
    read = {k: parse_quantity(str(v)) for k, v in amounts.items() if _GPU_RESOURCE.fullmatch(k)}
    counts = {name: unreadable if count is None else count for name, count in read.items()}
    return {name: count for name, count in counts.items() if count}
