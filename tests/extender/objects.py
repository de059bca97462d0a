"""Builds Pod and Node manifests for tests."""

from tests.sharing.kubelet import GPU


def pod(name, memory="8000", count=1, resource=GPU, **spec):
    """Return a Pod that requests `count` replicas and has `memory` as its annotation."""
    limits = {resource: str(count)} if count else {}
    container = {"name": "main", "image": "none", "resources": {"limits": limits}}
    annotations = {} if memory is None else {"gpu-memory": memory}
    return {
        "metadata": {"name": name, "namespace": "default", "annotations": annotations},
        "spec": {"schedulerName": "gpustat", "containers": [container], **spec},
    }


def node(name, address, allocatable, labelled=None):
    """Return a Node.

    `allocatable` is a count of nvidia.com/gpu, or a dict of counts by resource. `labelled` is the
    value of the nvidia.com/gpu.count label.
    """
    gpus = allocatable if isinstance(allocatable, dict) else {GPU: allocatable}
    amounts = {"cpu": "64", "memory": "256Gi", "pods": "110"} | {k: str(n) for k, n in gpus.items()}
    labels = {} if labelled is None else {f"{GPU}.count": str(labelled)}
    return {
        "metadata": {"name": name, "labels": labels},
        "status": {
            "capacity": amounts,
            "allocatable": amounts,
            "addresses": [{"type": "InternalIP", "address": address}],
        },
    }
