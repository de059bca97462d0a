"""What the watches have seen of each node: its Node, its devices, and the controller's rules."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpustat_svc.cluster.controller import device_taints
from gpustat_svc.cluster.controller.device_taints import SliceDevice, TaintRule
from gpustat_svc.cluster.controller.verdicts import NodeCondition, current_condition
from gpustat_svc.cluster.kube.objects import Json, internal_ip
from gpustat_svc.model.resources import PREFIX

GPU_NODE_LABEL = "nvidia.com/gpu.present"


@dataclass
class NodeObjects:
    """The objects under one node name. `uid` is empty if there is no such Node."""

    uid: str = ""
    ip: str = ""
    shows_gpus: bool = False  # The Node has NVIDIA's label or resources.
    condition: NodeCondition | None = None
    # The Node's resourceVersion after the controller's last write, until the watch has caught up.
    written_version: int = 0
    slices: dict[str, list[SliceDevice]] = field(default_factory=dict)  # By UID.
    rules: dict[str, TaintRule] = field(default_factory=dict)  # By UID.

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
            node.condition, node.written_version = current_condition(item), 0
        node.uid, node.ip = metadata["uid"], internal_ip(item)
        self._on_change(metadata["name"])

    def record_write(self, item: Json) -> None:
        """Note the Node that the API server returned for a write of the condition."""
        metadata = item["metadata"]
        if (node := self.nodes.get(metadata["name"])) and node.uid == metadata["uid"]:
            node.condition = current_condition(item)
            node.written_version = int(metadata["resourceVersion"])

    def update_slice(self, item: Json) -> None:
        if name := item["spec"].get("nodeName"):
            uid = item["metadata"]["uid"]
            self._entry(name, uid).slices[uid] = list(device_taints.parse_devices(item))
            self._on_change(name)

    def update_rule(self, item: Json) -> None:
        uid = item["metadata"]["uid"]
        if rule := device_taints.parse_rule(item):
            self._entry(rule.node, uid).rules[uid] = rule
            self._on_change(rule.node)
        else:  # Somebody has edited the rule, so the controller no longer owns it.
            self.delete(uid)

    def delete(self, uid: str) -> None:
        """Forget an object of any kind."""
        if not (node := self.nodes.get(name := self._node_names.pop(uid, ""))):
            return
        node.slices.pop(uid, None)
        node.rules.pop(uid, None)
        if node.uid == uid:
            node.uid, node.condition = "", None
        if not (node.uid or node.slices or node.rules):
            del self.nodes[name]
        self._on_change(name)

    def _entry(self, name: str, uid: str) -> NodeObjects:
        self._node_names[uid] = name
        return self.nodes.setdefault(name, NodeObjects())
