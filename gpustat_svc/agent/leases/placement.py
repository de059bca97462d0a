"""Chooses among the devices that a demand fits on.

Sets of devices are compared by these rules, the most important first:

1. All devices of the set are of the same GPU model.
2. The set has fewer degraded GPUs.
3. The links between its GPUs are faster, as NVLink is faster than PCIe.
4. Its devices are fuller, or emptier if the demand asks to spread.

Rules 2 and 3 are combined in one number, the cost of the set. That is the sum of a cost for each
degraded GPU and a cost for the link between each pair of GPUs.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.ledger import Candidate
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_DEGRADED, LINK_KIND_SYSTEM

# The search is exhaustive if there are at most this many possible sets, as for any demand on 16
# GPUs. With more sets, a greedy search chooses.
MAX_SETS = 13_000
# A link costs this number to the power of its `LinkKind`, which counts up from the fastest kind.
# The number is so large that one slower link costs more than all of a set's faster links together.
_STEP = 1 << 16
# One degraded GPU likewise costs more than all of a set's links together.
_DEGRADED_COST = _STEP ** (LINK_KIND_SYSTEM + 1)

# A matrix in which [a][b] is the cost of the link between the devices at positions a and b of a
# pool, and [a][a] is the cost of device a itself, which is zero unless its GPU is degraded.
_Costs = tuple[tuple[int, ...], ...]


def choose(demand: ParsedDemand, fitting: Sequence[Candidate]) -> list[str]:
    """Return the UUIDs of the best devices for a demand, or an empty list if too few fit."""
    if len(fitting) < (count := demand.device_count):
        return []
    rank = functools.partial(_rank, demand)
    if count == 1:
        return [min(fitting, key=rank).uuid]
    # A job on several GPUs runs at the pace of the slowest. So each model with enough devices is a
    # pool to choose from, and models are mixed only if there is no such pool.
    ranked, by_model = sorted(fitting, key=rank), defaultdict(list)
    for candidate in ranked:
        by_model[candidate.account.gpu.name].append(candidate)
    choices = []
    for pool in [pool for pool in by_model.values() if len(pool) >= count] or [ranked]:
        cost, positions = _cheapest(_costs(pool), count)
        # Between sets of equal cost from different pools, the rank of their worst device decides.
        choices.append((cost, rank(pool[positions[-1]]), [pool[n].uuid for n in positions]))
    return min(choices, key=lambda choice: choice[:2])[2]


def _rank(demand: ParsedDemand, candidate: Candidate) -> tuple[bool, int]:
    """Return a sort key: degraded GPUs last, and the fullest first, or to spread the emptiest."""
    available = candidate.account.available_bytes or 0
    is_degraded = candidate.account.gpu.health.state == HEALTH_STATE_DEGRADED
    return is_degraded, -available if demand.spread else available


def _costs(pool: Sequence[Candidate]) -> _Costs:
    """Return the matrix of costs for a pool of devices."""
    rows = []
    for uuid, account, _passes_filter in pool:
        costs = {link.uuid: _STEP**link.kind for link in account.gpu.topology.links}
        costs[uuid] = _DEGRADED_COST * (account.gpu.health.state == HEALTH_STATE_DEGRADED)
        # An unknown link counts as the slowest kind of link.
        rows.append(tuple(costs.get(other.uuid, _STEP**LINK_KIND_SYSTEM) for other in pool))
    return tuple(rows)


@functools.lru_cache(maxsize=32)
def _cheapest(costs: _Costs, count: int) -> tuple[int, tuple[int, ...]]:
    """Return the cost of the cheapest set of `count` devices, and their positions in the pool.

    Of sets that cost the same, the one with the lowest positions wins, because the pool is sorted
    by rank. This is a branch-and-bound search, which starts from the best greedy result.
    """
    best = min(_grown_from(costs, first, count) for first in range(len(costs)))
    if math.comb(len(costs), count) > MAX_SETS:
        return best
    cheapest_pair = min(cost for n, row in enumerate(costs) for cost in row[n + 1 :])
    # Completing a set that has n devices so far adds links that cost at least rest[n].
    rest = [cheapest_pair * (math.comb(count, 2) - math.comb(n, 2)) for n in range(count + 1)]

    def extend(chosen: tuple[int, ...], cost: int) -> None:
        """Try each way to complete the set `chosen`, unless none of them can beat `best`."""
        nonlocal best
        if (cost + rest[len(chosen)], chosen) >= best:
            return
        if len(chosen) == count:
            best = cost, chosen
            return
        for n in range(chosen[-1] + 1 if chosen else 0, len(costs) - count + len(chosen) + 1):
            extend((*chosen, n), cost + costs[n][n] + sum(map(costs[n].__getitem__, chosen)))

    extend((), 0)
    return best


def _grown_from(costs: _Costs, first: int, count: int) -> tuple[int, tuple[int, ...]]:
    """Return the cost and positions of a set that is chosen greedily.

    The set starts with the device at position `first`. Each step adds the device that raises the
    cost of the set the least.
    """
    added_cost = {n: row[n] for n, row in enumerate(costs)}
    chosen, total, following = [], 0, first
    for _ in range(count):
        chosen.append(following)
        total += added_cost.pop(following)
        for other in added_cost:
            added_cost[other] += costs[following][other]
        following = min(added_cost, key=added_cost.__getitem__, default=-1)
    return total, tuple(sorted(chosen))
