"""What the watches have seen of each node: its Node, pods, devices and the controller's rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpustat_svc.cluster.controller import device_taints, node_taint, verdicts
from gpustat_svc.cluster.controller.device_taints import SliceDevice, TaintRule
from gpustat_svc.cluster.controller.memory import Advertisement, PodMemory
from gpustat_svc.cluster.controller.verdicts import NodeCondition
from gpustat_svc.cluster.kube.gpu_objects import GpuNode, parse_node
from gpustat_svc.cluster.kube.objects import Json
from gpustat_svc.model.resources import PREFIX

GPU_NODE_LABEL = "nvidia.com/gpu.present"


class OwnFields(NamedTuple):
    """The parts of a Node that the controller writes."""

    condition: NodeCondition | None = None
    heartbeat_time: float = 0
    taint_keys: frozenset[str] = frozenset()
    advertisement: Advertisement = Advertisement()

    @classmethod
    def of(cls, node: Json) -> "OwnFields":
        condition, heartbeat_time = verdicts.current_condition(node)
        return cls(condition, heartbeat_time, node_taint.own_keys(node), Advertisement.of(node))

    @property
    def is_tainted(self) -> bool:
        """Whether the node has the taint of a sick one."""
        return node_taint.UNHEALTHY in self.taint_keys


@dataclass
class NodeObjects:
    """The objects under one node name. `uid` is empty if there is no such Node."""

    uid: str = ""
    resources: GpuNode | None = None
    shows_gpus: bool = False  # The Node has NVIDIA's label or resources.
    own: OwnFields = field(default_factory=OwnFields)
    version: int = 0  # The last resourceVersion of the Node that the watch has seen.
    # That after the controller's last write, until the watch has caught up.
    written_version: int = 0
    # These three are by UID. A pod is listed only if it requests or declares GPU memory.
    pods: dict[str, PodMemory] = field(default_factory=dict)
    slices: dict[str, list[SliceDevice]] = field(default_factory=dict)
    rules: dict[str, TaintRule] = field(default_factory=dict)

    @property
    def ip(self) -> str:
        return self.resources.address if self.resources else ""

    @property
    def is_gpu_node(self) -> bool:
        return bool(self.uid and (self.shows_gpus or self.slices or self.rules))

    @property
    def devices(self) -> list[SliceDevice]:
        return [device for devices in self.slices.values() for device in devices]


class ObjectCache:
    """Every node's objects, fed by the informers. `on_change` gets the name of a changed node."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.nodes: dict[str, NodeObjects] = {}
        self.gpu_nodes: set[str] = set()
        self.tainted_nodes: set[str] = set()
        self._on_change = on_change
        self._node_names: dict[str, str] = {}  # By the UID of any object.

    def update_node(self, item: Json) -> None:
        metadata = item["metadata"]
        node = self._entry(metadata["name"], metadata["uid"])
        resources = (item.get("status") or {}).get("capacity") or {}
        is_labelled = (metadata.get("labels") or {}).get(GPU_NODE_LABEL) == "true"
        node.shows_gpus = is_labelled or any(name.startswith(PREFIX) for name in resources)
        # The response to a write can arrive before the watch's events about earlier versions.
        if node.uid != metadata["uid"] or int(metadata["resourceVersion"]) >= node.written_version:
            node.own, node.written_version = OwnFields.of(item), 0
        node.uid, node.resources = metadata["uid"], parse_node(item)
        node.version = int(metadata["resourceVersion"])
        self._note_change(metadata["name"])

    def record_response(self, item: Json) -> None:
        """Note a Node that the API server has returned, unless the watch has seen a later one."""
        metadata = item["metadata"]
        node, version = self.nodes.get(metadata["name"]), int(metadata["resourceVersion"])
        if node and node.uid == metadata["uid"] and version > node.version:
            node.own, node.written_version = OwnFields.of(item), version
            self._note_change(metadata["name"])

    def update_pod(self, item: Json) -> None:
        uid, name = item["metadata"]["uid"], item["spec"]["nodeName"]
        if not any(pod := PodMemory.of(item)):
            self.delete(uid)
        elif (pods := self._entry(name, uid).pods).get(uid) != pod:
            pods[uid] = pod
            self._note_change(name)

    def update_slice(self, item: Json) -> None:
        if name := item["spec"].get("nodeName"):
            uid = item["metadata"]["uid"]
            self._entry(name, uid).slices[uid] = list(device_taints.parse_devices(item))
            self._note_change(name)

    def update_rule(self, item: Json) -> None:
        uid = item["metadata"]["uid"]
        if rule := device_taints.parse_rule(item):
            self._entry(rule.node, uid).rules[uid] = rule
            self._note_change(rule.node)
        else:  # Somebody has edited the rule, so the controller no longer owns it.
            self.delete(uid)

    def delete(self, uid: str) -> None:
        """Forget an object of any kind."""
        if not (node := self.nodes.get(name := self._node_names.pop(uid, ""))):
            return
        node.pods.pop(uid, None)
        node.slices.pop(uid, None)
        node.rules.pop(uid, None)
        if node.uid == uid:
            node.uid, node.own = "", OwnFields()
        if not (node.uid or node.pods or node.slices or node.rules):
            del self.nodes[name]
        self._note_change(name)

    def _entry(self, name: str, uid: str) -> NodeObjects:
        self._node_names[uid] = name
        return self.nodes.setdefault(name, NodeObjects())

    def _note_change(self, name: str) -> None:
        node = self.nodes.get(name) or NodeObjects()
        (self.gpu_nodes.add if node.is_gpu_node else self.gpu_nodes.discard)(name)
        (self.tainted_nodes.add if node.own.is_tainted else self.tainted_nodes.discard)(name)
        self._on_change(name)
