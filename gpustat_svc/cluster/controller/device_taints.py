"""Works out which devices in NVIDIA's ResourceSlices need a DeviceTaintRule."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpustat_svc.cluster.kube.objects import Json
from gpustat_svc.model.devices import is_usable
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_UNHEALTHY, Gpu

DRIVER = "gpu.nvidia.com"
TAINT = {"key": "gpustat-svc/unhealthy", "effect": "NoSchedule"}
MANAGED_BY, MANAGER = "app.kubernetes.io/managed-by", "gpustat-svc-controller"
_NODE, _GPU = "gpustat-svc/node", "gpustat-svc/gpu"


class SliceDevice(NamedTuple):
    """A GPU or MIG device as NVIDIA's DRA driver publishes it."""

    pool: str
    name: str
    uuid: str  # It is empty for a MIG device that the driver would make on demand.
    parent_uuid: str


class TaintRule(NamedTuple):
    """One of the controller's rules. It selects one device, so each MIG device needs its own."""

    node: str
    pool: str
    device: str
    gpu_uuid: str

    @property
    def name(self) -> str:
        """The object's name. It follows from the fields, so a rule cannot be created twice."""
        digest = hashlib.sha256("\0".join(self).encode()).hexdigest()[:10]
        return f"gpustat-{self.node[:150].rstrip('.-')}-{self.device}-{digest}"

    def manifest(self, api_version: str, owners: Sequence[Json]) -> Json:
        metadata = {
            "name": self.name,
            "labels": {MANAGED_BY: MANAGER},
            "annotations": {_NODE: self.node, _GPU: self.gpu_uuid},
            "ownerReferences": list(owners),
        }
        selector = {"driver": DRIVER, "pool": self.pool, "device": self.device}
        spec = {"deviceSelector": selector, "taint": TAINT}
        kind = {"apiVersion": api_version, "kind": "DeviceTaintRule"}
        return {**kind, "metadata": metadata, "spec": spec}


def parse_rule(item: Json) -> TaintRule | None:
    """Return a DeviceTaintRule as a `TaintRule`, or None if it is not the controller's own."""
    annotations = item["metadata"].get("annotations") or {}
    selector = item["spec"].get("deviceSelector") or {}
    device = selector.get("pool", ""), selector.get("device", "")
    rule = TaintRule(annotations.get(_NODE, ""), *device, annotations.get(_GPU, ""))
    return rule if rule.name == item["metadata"]["name"] else None


def parse_devices(resource_slice: Json) -> Iterator[SliceDevice]:
    spec = resource_slice["spec"]
    for device in spec.get("devices") or ():
        attributes = device.get("basic", device).get("attributes") or {}  # v1beta1 has `basic`.
        texts = {k.removeprefix(f"{DRIVER}/"): v.get("string", "") for k, v in attributes.items()}
        uuids = texts.get("uuid", ""), texts.get("parentUUID", "")
        yield SliceDevice(spec["pool"]["name"], device["name"], *uuids)


def wanted_rules(
    node: str, gpus: Sequence[Gpu], devices: Sequence[SliceDevice], existing: Collection[TaintRule]
) -> set[TaintRule]:
    """Return the rules that a node should have. `gpus` is empty if its agent cannot be believed."""
    # A GPU stays tainted until it is seen to be usable.
    sick = {gpu.uuid for gpu in gpus if gpu.health.state == HEALTH_STATE_UNHEALTHY and gpu.uuid}
    sick |= {rule.gpu_uuid for rule in existing} - {gpu.uuid for gpu in gpus if is_usable(gpu)}
    parents = {device.uuid: gpu.uuid for gpu in gpus for device in gpu.mig_devices if device.uuid}
    ruled = {(rule.pool, rule.device): rule.gpu_uuid for rule in existing}
    wanted = set()
    for device in devices:
        uuid = device.parent_uuid or parents.get(device.uuid, device.uuid)
        if uuid.startswith("MIG-"):  # A GPU that has failed lists no MIG devices.
            uuid = ruled.get((device.pool, device.name), "")
        if uuid in sick:
            wanted.add(TaintRule(node, device.pool, device.name, uuid))
    # Slices vanish while NVIDIA's driver restarts, and the taint must be there when they return.
    published = {(device.pool, device.name) for device in devices}
    unpublished = (rule for rule in existing if (rule.pool, rule.device) not in published)
    return wanted | {rule for rule in unpublished if rule.gpu_uuid in sick}
