"""Chooses among the devices that a demand fits on."""

from collections import defaultdict
from collections.abc import Sequence

from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.capacity.ledger import Candidate
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_DEGRADED


def choose(demand: ParsedDemand, fitting: Sequence[Candidate]) -> list[str]:
    """Return the UUIDs of the best devices for a demand, or none if too few fit."""
    if len(fitting) < (count := demand.device_count):
        return []
    ranks = {candidate.uuid: _rank(demand, candidate) for candidate in fitting}
    # A job on several GPUs runs at the pace of the slowest, so one model is better than any mix.
    by_model = defaultdict(list)
    for uuid, account, _passes_filter in fitting:
        by_model[account.gpu.name].append(uuid)
    pools = [uuids for uuids in by_model.values() if len(uuids) >= count]
    if count == 1 or not pools:
        pools = [list(ranks)]
    choices = (sorted(pool, key=ranks.__getitem__)[:count] for pool in pools)
    return min(choices, key=lambda uuids: ranks[uuids[-1]])  # A set is as good as its worst.


def _rank(demand: ParsedDemand, candidate: Candidate) -> tuple[bool, int]:
    """Return a key by which healthy devices come first, and then the fullest or the emptiest."""
    available = candidate.account.available_bytes or 0
    is_degraded = candidate.account.gpu.health.state == HEALTH_STATE_DEGRADED
    return is_degraded, -available if demand.spread else available
