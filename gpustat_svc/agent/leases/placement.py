"""Chooses among the devices that a demand fits on.

In order of importance, a set is better if it is of one model, has fewer degraded GPUs, is better
connected, and suits the demand's placement.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.ledger import Candidate
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_DEGRADED, LINK_KIND_SYSTEM

# Every set is considered if there are at most this many, which covers any demand on 16 GPUs.
MAX_SETS = 13_000
# A set's cost is the sum over its pairs. One worse link costs more than any number of better ones.
_STEP = 1 << 16
_DEGRADED_COST = _STEP ** (LINK_KIND_SYSTEM + 1)

# The cost of each pair of GPUs. The diagonal has the cost of each GPU by itself.
_Costs = tuple[tuple[int, ...], ...]


def choose(demand: ParsedDemand, fitting: Sequence[Candidate]) -> list[str]:
    """Return the UUIDs of the best devices for a demand, or none if too few fit."""
    if len(fitting) < (count := demand.device_count):
        return []
    rank = functools.partial(_rank, demand)
    if count == 1:
        return [min(fitting, key=rank).uuid]
    # A job on several GPUs runs at the pace of the slowest, so one model is better than any mix.
    ranked, by_model = sorted(fitting, key=rank), defaultdict(list)
    for candidate in ranked:
        by_model[candidate.account.gpu.name].append(candidate)
    choices = []
    for pool in [pool for pool in by_model.values() if len(pool) >= count] or [ranked]:
        cost, positions = _cheapest(_costs(pool), count)
        choices.append((cost, rank(pool[positions[-1]]), [pool[n].uuid for n in positions]))
    return min(choices, key=lambda choice: choice[:2])[2]


def _rank(demand: ParsedDemand, candidate: Candidate) -> tuple[bool, int]:
    """Return a key by which healthy devices come first, and then the fullest or the emptiest."""
    available = candidate.account.available_bytes or 0
    is_degraded = candidate.account.gpu.health.state == HEALTH_STATE_DEGRADED
    return is_degraded, -available if demand.spread else available


def _costs(pool: Sequence[Candidate]) -> _Costs:
    rows = []
    for uuid, account, _passes_filter in pool:
        costs = {link.uuid: _STEP**link.kind for link in account.gpu.topology.links}
        costs[uuid] = _DEGRADED_COST * (account.gpu.health.state == HEALTH_STATE_DEGRADED)
        # An unknown link counts as the worst kind.
        rows.append(tuple(costs.get(other.uuid, _STEP**LINK_KIND_SYSTEM) for other in pool))
    return tuple(rows)


@functools.lru_cache(maxsize=32)
def _cheapest(costs: _Costs, count: int) -> tuple[int, tuple[int, ...]]:
    """Return the cost and positions of the cheapest set. Among equals, it is the earliest."""
    best = min(_grown_from(costs, first, count) for first in range(len(costs)))
    if math.comb(len(costs), count) > MAX_SETS:
        return best
    cheapest_pair = min(cost for n, row in enumerate(costs) for cost in row[n + 1 :])
    # For a set of each size, this is the least that the pairs still to be added can cost.
    rest = [cheapest_pair * (math.comb(count, 2) - math.comb(n, 2)) for n in range(count + 1)]

    def extend(chosen: tuple[int, ...], cost: int) -> None:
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
    """Return a good set, made by adding to one GPU whichever other costs the least."""
    added_cost = {n: row[n] for n, row in enumerate(costs)}
    chosen, total, following = [], 0, first
    for _ in range(count):
        chosen.append(following)
        total += added_cost.pop(following)
        for other in added_cost:
            added_cost[other] += costs[following][other]
        following = min(added_cost, key=added_cost.__getitem__, default=-1)
    return total, tuple(sorted(chosen))
