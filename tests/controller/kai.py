"""Pods as KAI Scheduler's users write them, and the chart's admission policies for such pods."""

import json
from contextlib import contextmanager

from gpustat_svc.cluster.kube.objects import parse_quantity
from tests.extender.cluster import PODS
from tests.harness import eventually

RESOURCE = "gpustat-svc/gpu-memory"
KEEP_OFF = {"key": RESOURCE, "operator": "DoesNotExist"}


def required(*terms):
    selector = {"nodeSelectorTerms": list(terms)}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}


KEPT_OFF = required({"matchExpressions": [KEEP_OFF]})


def container(limits=None, name="main", **fields):
    resources = {"resources": {"limits": limits}} if limits else {}
    return {"name": name, "image": "none", **resources, **fields}


def pod(annotations=None, limits=None, name="pod", **spec):
    """Return a Pod. One of KAI's has an annotation, and requests no nvidia.com/gpu."""
    labels = {"kai.scheduler/queue": "default-queue"}
    return {
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": {"containers": [container(limits)], **spec},
    }


def amounts(resources):
    return {name: parse_quantity(str(amount)) for name, amount in resources.items()}


def outcome(plane, body, method="POST", path=PODS):
    """Return the pod that the API server would store, or the message with which it refuses."""
    status, text = plane.send(method, f"{path}?dryRun=All", body)
    return json.loads(text) if status < 300 else json.loads(text)["message"]


@contextmanager
def policies(plane, *, mutate):
    """Turn on the chart's policies for a block. The API server takes a second to follow."""

    def are_in_force(validating, mutating):
        invalid, bare = (outcome(plane, pod({"gpu-memory": size})) for size in ("?", "1"))
        is_mutated = isinstance(bare, dict) and RESOURCE in str(bare["spec"])
        return (isinstance(invalid, str), is_mutated) == (validating, mutating)

    try:
        refuse_only = () if mutate else ("--set=admission.mutate=false",)
        plane.install("--set=admission.enabled=true", *refuse_only)
        eventually(lambda: are_in_force(True, mutate))
        yield
    finally:
        plane.install()
        eventually(lambda: are_in_force(False, False))
