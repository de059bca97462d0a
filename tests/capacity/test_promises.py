"""Seeded histories of stalls, restarts and bindings, and of the queue's fairness."""

import math
from types import SimpleNamespace

import pytest

from gpustat_client import _lease
from gpustat_svc.agent.leases import grace, unleased_use
from gpustat_svc.cluster.extender import node_capacity
from tests.capacity.node_model import KEEPALIVE, TICK, USABLE_GIB, NodeModel


@pytest.fixture
def new_node(monkeypatch):
    def make(seed, gpu_count):
        node = NodeModel(seed, gpu_count)
        monkeypatch.setattr(_lease, "time", SimpleNamespace(time=lambda: node.now))
        monkeypatch.setattr(_lease.LeaseSession, "_log", lambda *_arguments: None)
        return node

    return make


def run_with_stalls(node, step_count):
    """Take random steps, and check after each that no GPU is promised to more than it holds."""
    rng = node.rng

    def submit():
        if len(node.jobs) < 8:
            node.submit(rng.choice([None, 2, 4, 7]), rng.choice([1, 1, 2]))

    def finish_a_job():
        if running := [job for job in node.jobs if job.lease]:
            rng.choice(running).exit()

    def stop_a_waiter():
        if waiting := [job for job in node.jobs if not job.lease and job.stopped_at is None]:
            rng.choice(waiting).stopped_at = node.now

    def resume_waiters():
        for job in node.jobs:
            if job.stopped_at is not None and rng.random() < 0.5:
                node.counts["dropped"] += node.now - job.stopped_at > KEEPALIVE
                job.stopped_at = None

    def delete_a_pod():
        if node.pods:
            del node.processes[node.pods.pop(0)]

    def stall_server():
        for _ in range(8):  # A holder that is still reconnecting has no call to lose.
            node.tick()
        node.stall_server()

    weights = {node.tick: 40, submit: 8, finish_a_job: 6, stop_a_waiter: 1, resume_waiters: 1}
    weights |= {lambda: node.bind_pod(rng.choice([1, 5])): 8, delete_a_pod: 5}
    weights |= {node.restart_server: 1, stall_server: 1}
    for _ in range(step_count):
        rng.choices(list(weights), list(weights.values()))[0]()
        for uuid in node.uuids:
            assert node.promised_gib(uuid) <= USABLE_GIB, "Memory was promised twice."
        assert not any(job.lease and job.lease.lost for job in node.jobs), (
            "A holder lost its lease."
        )


@pytest.mark.parametrize("seed", range(3))
def test_what_running_holders_and_bound_pods_were_promised_never_exceeds_a_device(new_node, seed):
    run_with_stalls(node := new_node(seed, 2), 3000)
    assert min(node.counts[kind] for kind in ("started", "bound", "dropped")) > 5


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (grace, "STALL_SECONDS", math.inf),
        (_lease, "TRUST_GRANT_FOR_SECONDS", math.inf),
        (node_capacity, "Rejection", lambda *_arguments: None),
    ],
    ids=["server stalls", "client stalls", "extender in the grace period"],
)
def test_those_histories_fail_without_each_safeguard(new_node, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(AssertionError, match=r"promised twice|lost its lease"):
        run_with_stalls(new_node(0, 2), 3000)


def run_small_jobs(node, seconds, traceable):
    """Keep short, small jobs coming. Each releases its lease a second before it exits."""
    ends = {}
    for _ in range(round(seconds / TICK)):
        if sum(job.gib == 2 and not job.lease for job in node.jobs) < 2:
            node.submit(2, traceable=traceable)
        for job in [job for job in node.jobs if job.gib == 2 and job.lease]:
            node.processes[job.pid] = (job.lease.uuids[0], 1, traceable)
            if ends.setdefault(job.pid, node.now + node.rng.uniform(2, 8)) <= node.now:
                job.exit()
        for pid in [pid for pid, end in ends.items() if end + 1 + TICK <= node.now]:
            del node.processes[pid], ends[pid]
        yield node.tick()


@pytest.mark.parametrize("traceable", [True, False], ids=["traced", "untraced"])
@pytest.mark.parametrize("gib", [None, USABLE_GIB], ids=["whole", "sized"])
@pytest.mark.parametrize("seed", range(2))
def test_a_large_waiter_never_starves_behind_small_leases(new_node, seed, gib, traceable):
    node = new_node(seed, 4)
    for _snapshot in run_small_jobs(node, 45, traceable):
        if node.now == 30:
            assert node.counts["started"] > 20
            large = node.submit(gib, 4)
    assert large.lease


def test_it_would_starve_if_an_exiting_process_counted_as_unleased(new_node, monkeypatch):
    monkeypatch.setattr(unleased_use, "EXIT_SECONDS", 0)
    with pytest.raises(AssertionError):
        test_a_large_waiter_never_starves_behind_small_leases(new_node, 0, None, True)


@pytest.mark.parametrize("traceable", [True, False], ids=["traced", "untraced"])
@pytest.mark.parametrize("gib", [None, USABLE_GIB], ids=["whole", "sized"])
def test_a_waiter_holds_nothing_back_while_an_unleased_process_is_in_its_way(
    new_node, gib, traceable
):
    node = new_node(0, 4)
    node.processes[notebook := node.new_pid()] = (node.uuids[0], 3, traceable)
    large = node.submit(gib, 4)
    for snapshot in run_small_jobs(node, 45, traceable):
        if node.now < 30:
            assert snapshot.recovering or not any(gpu.sharing.held_back for gpu in snapshot.gpus)
        elif node.processes.pop(notebook, None):
            assert node.counts["started"] > 20
    assert large.lease
