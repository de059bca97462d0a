"""How one reading divides a GPU among its holders."""

import pytest

from gpustat_svc.agent.leases.platform import DEFAULT_PLATFORM
from gpustat_svc.agent.usage.shares import shares_of
from tests.double.machine import GIB
from tests.usage.meters import gpu, job

XORG = job("root", 0.5, name="Xorg", graphics_only=True)
NO_LIST = [{"field": "processes", "reason": "MISSING_REASON_FAILED"}]


def lease(user, gib=None, **fields):
    size = {"leased_bytes": gib * GIB} if gib else {"whole_device": True}
    return {"lease_holder": "x", "user": user, "start_time": {"seconds": 1}, **size, **fields}


def mig(uuid, instance, profile, gib=None, **fields):
    memory = gib and {"total_bytes": gib * GIB, "reserved_bytes": 0, "used_bytes": 0}
    return {
        "uuid": uuid,
        "gpu_instance_id": instance,
        "profile": profile,
        "memory": memory,
    } | fields


def divided(device, part="held"):
    found = {}
    for _device, shares in shares_of(device, DEFAULT_PLATFORM):
        for holder, share in shares.items():
            found[holder.user] = found.get(holder.user, 0) + getattr(share, part)
    return {user: pytest.approx(size) for user, size in found.items() if size}


HELD = {
    "nobody": (gpu(), {}),
    "a small job alone": (gpu(job("al")), {"al": 1}),
    "two jobs": (gpu(job("al", 30), job("bo", 10)), {"al": 0.75, "bo": 0.25}),
    "jobs without sizes": (gpu(job("al", None), job("bo", None)), {"al": 0.5, "bo": 0.5}),
    "a desktop": (gpu(XORG), {}),
    "a job beside a desktop": (gpu(XORG, job("al")), {"al": 1}),
    "a job of no known user": (gpu(job(""), job("al")), {"": 0.5, "al": 0.5}),
    "a job that is not listed": (gpu(used_gib=10), {"": 1}),
    "such a job beside a listed one": (gpu(job("al", 10), used_gib=40), {"": 0.75, "al": 0.25}),
    "a list that fails": (gpu(used_gib=10, missing=NO_LIST), {"": 1}),
    "an unused lease": (gpu(job("bo", 10), leases=[lease("al", 30)]), {"al": 0.75, "bo": 0.25}),
    "a lingering lease": (gpu(leases=[lease("al", 1, linger_end_time={"seconds": 9})]), {"al": 1}),
    "a lease and its job": (
        gpu(job("al", 5), job("bo", 10), leases=[lease("al", 10, used_bytes=5 * GIB)]),
        {"al": 0.5, "bo": 0.5},
    ),
    "an overrun": (
        gpu(job("al", 30), job("bo", 10), leases=[lease("al", 10, used_bytes=30 * GIB)]),
        {"al": 0.75, "bo": 0.25},
    ),
    "a lease whose job is not listed": (gpu(used_gib=8, leases=[lease("al", 10)]), {"al": 1}),
    "an intruder": (gpu(job("bo", 20), leases=[lease("al")]), {"al": 0.8, "bo": 0.2}),
    "MIG devices": (
        gpu(
            job("al", mig_uuid="a"),
            mig_devices=[
                mig("a", 1, "3g.40gb", 40),
                mig("b", 2, "1g.10gb", 10, sharing={"tenants": [lease("bo")]}),
                mig("c", 3, "1g.10gb", 10),
            ],
        ),
        {"al": 0.5, "bo": 0.125},
    ),
    "one compute instance of two": (
        gpu(job("al", mig_uuid="a"), mig_devices=[mig("a", 1, "1c.2g.20gb", 20)]),
        {"al": 0.125},
    ),
    "a MIG device without a size": (
        gpu(job("al", mig_uuid="a"), mig_devices=[mig("a", 1, "2g.20gb")]),
        {"al": 0.25},
    ),
    "a lease from before MIG": (
        gpu(leases=[lease("al")], mig_devices=[mig("a", 1, "3g.40gb", 40)]),
        {"al": 1},
    ),
}


@pytest.mark.parametrize("case", HELD)
def test_a_gpu_is_divided_by_memory(case):
    device, expected = HELD[case]
    assert divided(device) == expected


@pytest.mark.parametrize(
    ("percents", "utilization", "busy", "unmeasured"),
    [
        ([70, 0], {"gpu_percent": 70}, {"0": 0.5}, {}),
        ([None], {"gpu_percent": 70}, {"0": 1}, {}),
        ([None, None], {"gpu_percent": 0}, {}, {}),
        ([None, None], {"gpu_percent": 70}, {}, {"0": 0.5, "1": 0.5}),
        ([None], {}, {}, {"0": 1}),
        ([0], {"gpu_percent": 0, "encoder_percent": 30}, {"0": 1}, {}),
        ([0, 0], {"gpu_percent": 0, "encoder_percent": 30}, {}, {"0": 0.5, "1": 0.5}),
    ],
)
def test_time_is_only_busy_or_idle_on_evidence(percents, utilization, busy, unmeasured):
    jobs = [job(str(user), sm_percent=percent) for user, percent in enumerate(percents)]
    device = gpu(*jobs, utilization=utilization)
    assert (divided(device, "busy"), divided(device, "unmeasured")) == (busy, unmeasured)


def test_a_gpu_whose_use_is_unknown_is_not_observed():
    unreadable = gpu(missing=NO_LIST)
    unreadable.ClearField("memory")
    elsewhere = gpu(leases=[{"lease_holder": "another server", "whole_device": True}])
    counts = [
        len(list(shares_of(each, DEFAULT_PLATFORM))) for each in (unreadable, elsewhere, gpu())
    ]
    assert counts == [0, 0, 1]
