"""Decides which nodes have the taints that keep new pods off them."""

from collections.abc import Set

from gpustat_svc.cluster.controller.device_taints import TAINT
from gpustat_svc.cluster.controller.settings import TaintLimit
from gpustat_svc.cluster.controller.verdicts import NodeCondition
from gpustat_svc.cluster.kube.objects import Json

# These are the keys. The second lets a node drain whose resource cannot be lowered to its memory.
UNHEALTHY, OVERCOMMITTED = TAINT["key"], "gpustat-svc/overcommitted"
_EFFECT = TAINT["effect"]


def own_keys(node: Json) -> frozenset[str]:
    """Return the keys of the controller's taints on a Node."""
    keys = (UNHEALTHY, OVERCOMMITTED)
    return frozenset(key for key in keys if any(_is(taint, key) for taint in _taints_of(node)))


def patch_for(node: Json, key: str, is_wanted: bool) -> Json:
    """Return the patch that adds or removes a taint.

    A patch replaces the whole list of taints. With the resourceVersion, it fails instead of undoing
    what somebody else has written since `node` was read.
    """
    others = [taint for taint in _taints_of(node) if not _is(taint, key)]
    return {
        "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
        "spec": {"taints": [*others, {"key": key, "effect": _EFFECT}] if is_wanted else others},
    }


def needs_taint(condition: NodeCondition | None, is_tainted: bool, tainted_gpus: Set[str]) -> bool:
    """Return whether a node needs UNHEALTHY, if device taints keep pods off `tainted_gpus`."""
    if not condition or condition.status == "Unknown":
        return is_tainted  # Only evidence adds the taint, and only evidence removes it.
    return bool(condition.unhealthy.keys() - tainted_gpus)


class TaintQuota:
    """Keeps the tainted nodes within the limit, so that no common fault can close the cluster.

    `gpu_nodes` and `tainted_nodes` are sets of names, which their owner keeps up to date.
    """

    def __init__(self, limit: TaintLimit, gpu_nodes: Set[str], tainted_nodes: Set[str]) -> None:
        self.limit = limit
        self.withheld: set[str] = set()  # The nodes that need the taint, and may not have it.
        self._gpu_nodes = gpu_nodes
        self._tainted_nodes = tainted_nodes
        # A node counts from before its write, which may take effect even if it seems to fail.
        self._admitted: set[str] = set()

    @property
    def max_count(self) -> int:
        return self.limit.of(len(self._gpu_nodes))

    def admit(self, name: str) -> bool:
        """Return whether a node that needs the taint may have it."""
        counted = self._admitted | self._tainted_nodes
        if name not in counted and len(counted) >= self.max_count:
            self.withheld.add(name)
            return False
        self.withheld.discard(name)
        self._admitted.add(name)
        return True

    def release(self, name: str) -> None:
        """Note that a node does not need the taint. It counts until the taint has gone."""
        self.withheld.discard(name)
        self._admitted.discard(name)


def _taints_of(node: Json) -> list[Json]:
    return (node.get("spec") or {}).get("taints") or []


def _is(taint: Json, key: str) -> bool:
    return (taint["key"], taint["effect"]) == (key, _EFFECT)
