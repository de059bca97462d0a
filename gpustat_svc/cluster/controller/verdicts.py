"""Works out a node's GpuUnhealthy condition and its Events, from its agent's status.

The condition's message lists the unhealthy GPUs and the faults of the node. That is all the memory
that the controller needs, so after a restart it repeats no Event.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc._base.text import printable
from gpustat_svc.cluster.kube import agents
from gpustat_svc.cluster.kube.agents import AgentStatus
from gpustat_svc.cluster.kube.objects import Json, parse_time
from gpustat_svc.model.devices import is_late, is_usable
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_UNHEALTHY, Condition, Gpu, Snapshot

CONDITION_TYPE = "GpuUnhealthy"
FIELDS = ("health.state", "health.conditions", "mig_devices.uuid")
# A node becomes Unknown only after this long, so that an agent's restart causes no write. One with
# a fault takes longer, because it would page somebody again when it became True once more.
UNKNOWN_AFTER_SECONDS, FAULT_UNKNOWN_AFTER_SECONDS = 5.0, 300.0
# An Event's message may have 1,024 bytes.
MAX_CAUSES_BYTES = 900
MAX_CODE_LENGTH = 64

# This matches the line about one GPU in a condition's message. The causes in such a line have no
# line break, so their text cannot be mistaken for the line about another GPU.
_GPU_LINE = re.compile(r"^GPU ([0-9]+) \(([^)]*)\): .*$", re.MULTILINE)
_NO_UUID = "no UUID"
# The line about a fault of the node starts with its key, which is this prefix and the code.
_NODE_PREFIX = "Node: "
_NODE_LINE = re.compile(rf"^({_NODE_PREFIX}\w*): .*$", re.MULTILINE)
_REASONS = {
    agents.NO_DRIVER: "DriverUnavailable",
    agents.SIMULATED: "AgentSimulated",
}


class NodeCondition(NamedTuple):
    """The status, reason and message of a node's condition, without its timestamps."""

    status: str
    reason: str
    message: str

    @property
    def unhealthy(self) -> dict[str, str]:
        """The message's line about each unhealthy GPU and each fault of the node, by its key."""
        matches = _GPU_LINE.finditer(self.message)
        gpus = {(m[1] if m[2] == _NO_UUID else m[2]): m[0] for m in matches}
        return gpus | {m[1]: m[0] for m in _NODE_LINE.finditer(self.message)}


class NodeEvent(NamedTuple):
    """The fields of a Kubernetes Event about one GPU, or one fault of the node."""

    type: str
    reason: str
    message: str


def current_condition(node: Json) -> tuple[NodeCondition | None, float]:
    """Return a Node's condition, and the Unix time of its last heartbeat."""
    for entry in (node.get("status") or {}).get("conditions") or ():
        if entry["type"] == CONDITION_TYPE:
            condition = NodeCondition(*(entry.get(name, "") for name in NodeCondition._fields))
            return condition, parse_time(entry.get("lastHeartbeatTime")) or 0
    return None, 0


def delayed(
    wanted: NodeCondition, current: NodeCondition | None, unknown_seconds: float
) -> NodeCondition | None:
    """Return the condition to write, which stays as it is until health has long been unknown."""
    may_still_be_true = current and current.status == "True" and wanted.unhealthy
    delay = FAULT_UNKNOWN_AFTER_SECONDS if may_still_be_true else UNKNOWN_AFTER_SECONDS
    return current if wanted.status == "Unknown" and unknown_seconds < delay else wanted


def trusted_gpus(status: AgentStatus) -> list[Gpu]:
    """Return the GPUs whose health can be believed. Faults are known even without a driver."""
    return list(_trusted_snapshot(status).gpus)


def wanted_condition(status: AgentStatus, current: NodeCondition | None) -> NodeCondition:
    gpus = {_key(gpu): gpu for gpu in trusted_gpus(status)}
    before = current.unhealthy if current else {}
    sick = {key: gpu for key, gpu in gpus.items() if gpu.health.state == HEALTH_STATE_UNHEALTHY}
    node_faults = dict(map(_node_fault_entry, _trusted_snapshot(status).conditions))
    now = {key: _line(gpu) for key, gpu in sick.items()} | node_faults
    unknown = [gpu for key, gpu in gpus.items() if key not in now and not is_usable(gpu)]
    is_only_late = unknown and not status.problem and all(map(is_late, unknown))
    is_news = now.keys() - before.keys() or (node_faults and current and current.status != "True")
    if current and is_only_late and not is_news:
        return current  # The GPUs are only late, so the next reading decides their health.
    # A GPU stays listed until it is seen to be usable, or a working agent no longer has it.
    kept = {
        key: line
        for key, line in before.items()
        if (not is_usable(gpus[key]) if key in gpus else status.problem)
    }
    if _may_miss_node_faults(gpus.values()):
        kept |= {key: line for key, line in before.items() if key.startswith(_NODE_PREFIX)}
    lines = sorted((kept | now).values())
    if now:
        causes = {c.code for gpu in sick.values() for c in gpu.health.conditions}
        is_only_cordoned = causes == {ConditionCode.CORDONED} and not node_faults
        reason = "GpuCordoned" if is_only_cordoned else "GpuFault"
        return NodeCondition("True", reason, "\n".join(lines))
    if not (status.problem or unknown):
        return NodeCondition("False", "GpusUsable", "No GPU is unhealthy or cordoned.")
    if status.problem:
        reason = _REASONS.get(status.problem, "AgentUnreachable")
        code = f" ({status.detail})" if status.problem == agents.NO_DRIVER else ""
        why = f"The node has a GPU agent {status.problem}{code}."
    else:
        reason, why = "HealthUnknown", "The health of some GPUs cannot be read."
    why += " These were unhealthy when last seen:" if lines else ""
    return NodeCondition("Unknown", reason, "\n".join([why, *lines]))


def events(
    before: Mapping[str, str], after: Mapping[str, str], status: AgentStatus
) -> Iterator[NodeEvent]:
    """Yield an Event for each fault of a GPU or the node that began or ended between conditions."""
    for key in sorted(after.keys() - before.keys()):
        yield NodeEvent("Warning", "GpuUnhealthy", after[key])
    for gpu in trusted_gpus(status):
        if _key(gpu) in before.keys() - after.keys():
            yield NodeEvent("Normal", "GpuRecovered", f"{_name(gpu)} can be used again.")
    for key in sorted(before.keys() - after.keys()):
        if key.startswith(_NODE_PREFIX):
            code = key.removeprefix(_NODE_PREFIX)
            yield NodeEvent("Normal", "GpuRecovered", f"The node's fault {code} has ended.")


def _trusted_snapshot(status: AgentStatus) -> Snapshot:
    """Return the agent's snapshot, or an empty one if it cannot be believed."""
    is_current = status.problem in ("", agents.NO_DRIVER)
    return status.snapshot if status.snapshot and is_current else Snapshot()


def _may_miss_node_faults(gpus: Iterable[Gpu]) -> bool:
    """Return whether an agent has yet to read a GPU, or the faults that it has stored."""
    return any(
        is_late(gpu) or any(c.code == ConditionCode.FAULTS_UNKNOWN for c in gpu.health.conditions)
        for gpu in gpus
    )


def _key(gpu: Gpu) -> str:
    return gpu.uuid or str(gpu.index)


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({printable(gpu.uuid) or _NO_UUID})"


def _line(gpu: Gpu) -> str:
    causes = " ".join(f"{c.code}: {c.message}" for c in gpu.health.conditions)
    return f"{_name(gpu)}: {_shortened(causes)}"


def _node_fault_entry(fault: Condition) -> tuple[str, str]:
    """Return the key and the line of a fault of the node."""
    # The key must be found again in the line, whatever code the agent has sent.
    key = _NODE_PREFIX + re.sub(r"\W", "_", fault.code[:MAX_CODE_LENGTH], flags=re.ASCII)
    return key, f"{key}: {_shortened(fault.message)}"


def _shortened(causes: str) -> str:
    """Return the text as one line that fits in an Event."""
    return printable(causes).encode()[:MAX_CAUSES_BYTES].decode(errors="ignore")
