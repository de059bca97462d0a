"""The simulation on fixed seeds, and the proof that each of its checks can fail."""

import math
from collections import Counter

import pytest

from gpustat_svc.agent.health import verdicts
from gpustat_svc.agent.health.monitor import NodeHealth
from gpustat_svc.agent.leases.grace import GracePeriod
from gpustat_svc.agent.leases.granted import GrantedLeases
from gpustat_svc.agent.leases.leases import Leases
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.store import store
from gpustat_svc.agent.store.locks import DirectoryLocks
from gpustat_svc.agent.usage import tables
from gpustat_svc.agent.usage.report import UsageScope
from tests.simulation import disturbances
from tests.simulation.checks import Violation
from tests.simulation.life import simulate, tally

SEEDS, HOURS = (1, 4, 16, 18, 21, 25), 0.25
VERDICTS = [
    *("HEALTHY", "DEGRADED", "UNHEALTHY", "UNKNOWN", "granted", "fits", "XID_48", "XID_149"),
    *("UNRESPONSIVE", "NVLINK_DOWN", "CORDONED", "FAULTS_UNKNOWN", "GPU_MISSING", "SXID_20034"),
    *("lingers", "granted by the second server", "granted on MIG", "GPU-seconds held"),
]


def skip_the_grace_period(self):
    self.ends_at = -math.inf


def charge_only_its_devices(self, reservation, uuids, _gpu_uuids):
    for uuid in self.by_uuid.keys() & uuids:
        self.by_uuid[uuid].add_lease(reservation, uuid)


def linger_for_ever(self, request, linger=GrantedLeases._linger):
    linger(self, request)
    request.linger_timer.cancel()


def count_all_again(_connection, unwritten, device):
    return list(unwritten.segments[device])


# Each has the check that must catch it, the seed that does so soonest, and what to replace. Any
# change to the model or the timing gives each seed another life, so SEEDS may then have to change.
FAULTS = {
    "a grant on old samples": (1, 1, Leases, "_is_confirmed", lambda *_: True),
    "a reset by one low energy sample": (2, 21, verdicts, "LOW_SAMPLES_FOR_RESET", 1),
    "a stall that makes every GPU unhealthy": (3, 21, verdicts, "UNHEALTHY_AFTER_SECONDS", 0),
    "no grace period after a restart": (4, 25, GracePeriod, "start", skip_the_grace_period),
    "servers that ignore each other": (4, 16, DirectoryLocks, "held_by_others", lambda _: {}),
    "a lease that a change of MIG hides": (4, 16, Ledger, "add_lease", charge_only_its_devices),
    "a lease that does not linger": (4, 21, GrantedLeases, "_linger", GrantedLeases.release),
    "the events of every remembered GPU": (5, 4, NodeHealth, "hides_gpus", lambda *_: False),
    "a reset that is never noticed": (6, 21, verdicts, "LOW_SAMPLES_FOR_RESET", math.inf),
    "a lease that lingers for ever": (6, 18, GrantedLeases, "_linger", linger_for_ever),
    "servers that both count a GPU's time": (7, 16, tables, "uncounted", count_all_again),
    "usage that is written only with events": (7, 1, store, "CHECKPOINT_INTERVAL_SECONDS", 3600),
    "the hours of hidden GPUs": (7, 4, UsageScope, "includes", lambda *_: True),
}


@pytest.mark.timeout(600)
def test_the_fixed_seeds_break_no_check_and_leave_no_branch_dead():
    counts = sum((simulate(seed, HOURS) for seed in SEEDS), Counter())
    print(tally(counts))
    expected = [f"disturbance {kind.__name__}" for kind in disturbances.WEIGHTS]
    expected += [f"verdict {word}" for word in VERDICTS]
    assert [key for key in expected if not counts[key]] == []


def test_a_seed_gives_the_same_life_each_time():
    assert simulate(SEEDS[0], 0.1) == simulate(SEEDS[0], 0.1)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_put_back_is_caught(monkeypatch, fault):
    number, quickest_seed, *replacement = FAULTS[fault]
    monkeypatch.setattr(*replacement)
    # The seeds are tried in turn, beginning with the one that showed it when they were chosen.
    first = SEEDS.index(quickest_seed)
    with pytest.raises(Violation, match=rf"^Check {number}: .*\nSeed \d+: "):  # noqa: PT012
        for seed in SEEDS[first:] + SEEDS[:first]:
            simulate(seed, HOURS)
