"""The filter that people type into `watch` and the web page.

Every word must match. A word that is a state selects only what is in that state. Otherwise the name
of a node or an owner selects only what has that name, and then likewise a word of a model's name.
Any other word matches the beginning of a word that is shown. Whatever they are, two neighbouring
words also match a text that has them side by side, such as "RTX 6000 Ada" beside a user called ada.

web/static/filter.js applies the same rule to the same `Terms`.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from gpustat_client import NodeState
from gpustat_svc.model import states, tenants, usage
from gpustat_svc.model.devices import lists_processes
from gpustat_svc.model.node_names import readable
from gpustat_svc.v1.snapshot_pb2 import Condition, Gpu, Process, Snapshot, Tenant, Waiter

# These are states even while nothing is in them, so that `free` never finds a user called freeman.
STATES = (
    *("healthy", "degraded", "unhealthy", "cordoned", "unknown", "free", "idle", "mig", "free-mig"),
    *("leased", "held", "overrun", "intruder", "lingering", "waiting", "fault", "unavailable"),
)
_WORD_END = "(?![a-z0-9])"
_PUNCTUATION = ',.:;()"“”'


class Terms(NamedTuple):
    """What the filter can find one thing by, in lower case."""

    states: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    text: str = ""
    model: tuple[str, ...] = ()
    uuid: str = ""  # It matches only from its start, because its parts can look like names.


class WordFilter:
    """The words that somebody has typed, and the names in the lab at this moment."""

    def __init__(self, text: str, nodes: Iterable[NodeState]) -> None:
        words = [word for typed in text.lower().split() if (word := typed.strip(_PUNCTUATION))]
        # A GPU in MIG mode is never free as a whole, so `mig free` can only mean its devices.
        self._words = ["free-mig" if w == "free" and "mig" in words else w for w in words]
        lab = [terms for node in nodes for terms in _all_terms(node)] if words else []
        self._names = {name for terms in lab for name in terms.names}
        self._models = {word for terms in lab for word in terms.model}

    @property
    def is_active(self) -> bool:
        return bool(self._words)

    def matches(self, *parts: Terms) -> bool:
        """Return whether each word matches one of these, such as a GPU or its node."""
        in_phrases = {
            word
            for pair in pairwise(self._words)
            if any(_has_words(part.text, " ".join(pair), _WORD_END) for part in parts)
            for word in pair
        }
        words = (word for word in self._words if word not in in_phrases)
        return all(any(self._has(part, word) for part in parts) for word in words)

    def _has(self, terms: Terms, word: str) -> bool:
        if word in STATES:
            return word in terms.states
        if word in self._names:
            return word in terms.names
        if word in self._models:
            return word in terms.model
        text = " ".join([*terms.states, *terms.names, *terms.model, terms.text])
        return _has_words(text, word) or terms.uuid.startswith(word)


def _has_words(text: str, words: str, end: str = "") -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(words)}{end}", text))


def node_terms(node: NodeState) -> Terms:
    snapshot = node.snapshot or Snapshot()
    host = node.address.rpartition(":")[0].strip("[]")
    names = [node.address, host, node.hostname]
    names += [name.partition(".")[0] for name in (host, node.hostname) if name[:1].isalpha()]
    is_in = {
        "fault": bool(snapshot.conditions),
        "unavailable": not readable(node),
        "waiting": snapshot.recovering,
    }
    words = [
        *(_condition_words(snapshot.conditions), snapshot.error.code, snapshot.error.message),
        "" if node.snapshot else f"{node.status} {node.error or ''}",
        snapshot.driver_version and f"driver {snapshot.driver_version}",
        "simulated" if snapshot.simulated else "",
        "waiting for lease holders" if snapshot.recovering else "",
    ]
    return _terms(_true(is_in), names, words)


def gpu_terms(gpu: Gpu, snapshot: Snapshot) -> Terms:
    """Return the terms of a GPU together with those of its processes and tenants."""
    processes = [*gpu.processes, *usage.unlisted_processes(gpu)]
    parts = [
        device := device_terms(gpu, snapshot),
        *(process_terms(process, snapshot) for process in processes),
        *(_tenant_terms(tenant, snapshot) for tenant in tenants.tenants_of(gpu)),
    ]
    return _terms(
        (state for part in parts for state in part.states),
        (name for part in parts for name in part.names),
        (part.text for part in parts),
    )._replace(model=device.model, uuid=device.uuid)


def device_terms(gpu: Gpu, snapshot: Snapshot) -> Terms:
    """Return the terms of a GPU that name none of its users."""
    is_in = {
        "unknown": not lists_processes(gpu),
        "leased": any(tenants.leases_of(gpu)),
        "held": states.is_held_back(gpu),
        "mig": gpu.mig_enabled or bool(gpu.mig_devices),
        "free-mig": any(usage.is_free(device, snapshot) for device in gpu.mig_devices),
    }
    own_states = [*states.states_of(gpu, snapshot), *_true(is_in)]
    words = [
        *("GPU", gpu.name, _condition_words(gpu.health.conditions)),
        *(device.profile for device in gpu.mig_devices),
        "" if lists_processes(gpu) else "processes unknown",
        "held back" if is_in["held"] else "",
        "host memory to lease" if usage.uses_host_memory(gpu) else "",
    ]
    model = tuple(sorted({"nvidia", *re.findall(r"[^ -]+", gpu.name.lower())}))
    return _terms(own_states, [str(gpu.index)], words)._replace(model=model, uuid=gpu.uuid.lower())


def process_terms(process: Process, snapshot: Snapshot) -> Terms:
    owner, workload = usage.owner_name(process), usage.workload_name(process.workload)
    is_in = {
        "unknown": owner == usage.UNKNOWN_OWNER,
        "idle": usage.is_long_idle(process, snapshot),
        "intruder": process.intruder,
    }
    names = [process.user, workload.partition(" ")[2]]
    words = [f"PID {process.pid}" if process.pid else "", process.name, workload]
    return _terms(_true(is_in), names, words)


def waiter_terms(waiter: Waiter) -> Terms:
    size = "" if waiter.HasField("memory_bytes") else "whole"
    return _terms(["waiting"], [_owner_in(waiter.holder)], [waiter.holder, size])


def _tenant_terms(tenant: Tenant, snapshot: Snapshot) -> Terms:
    workload = usage.workload_name(tenant.workload)
    is_in = {
        "idle": usage.is_long_idle(tenant, snapshot),
        "overrun": tenants.overrun_bytes(tenant) > 0,
        "lingering": tenant.HasField("linger_end_time"),
    }
    names = [tenant.user, workload.partition(" ")[2], _owner_in(tenant.lease_holder)]
    words = [tenant.lease_holder, workload, "whole" if tenant.whole_device else ""]
    return _terms(_true(is_in), names, words)


def _true(is_in: dict[str, bool]) -> list[str]:
    return [state for state, applies in is_in.items() if applies]


def _owner_in(holder: str) -> str:
    """Return the user in a holder's default name, such as "ada: train.py", or else all of it."""
    return holder.partition(":")[0]


def _all_terms(node: NodeState) -> Iterator[Terms]:
    yield node_terms(node)
    if snapshot := readable(node):
        yield from (gpu_terms(gpu, snapshot) for gpu in snapshot.gpus)
        yield from map(waiter_terms, snapshot.waiters)


def _condition_words(conditions: Iterable[Condition]) -> str:
    return " ".join(f"{each.code} {each.message} {each.remedy}" for each in conditions)


def _terms(own_states: Iterable[str], names: Iterable[str], words: Iterable[str]) -> Terms:
    return Terms(
        tuple(sorted(set(own_states))),
        tuple(sorted({name.lower() for name in names if name})),
        "|".join(filter(None, words)).lower(),  # No phrase spans two of them.
    )
