"""The table of what `run` blames for a command's failure."""

import pytest

from gpustat_client import HeldLease
from gpustat_svc.cli.run.failure import RECENT_SECONDS, Incidents
from gpustat_svc.cli.run.job_view import LeasedJob, device_views
from gpustat_svc.v1.snapshot_pb2 import Snapshot
from tests.double.machine import GIB

OWN_PID, START = 1, 1000


def causes(leased, used, *, bob=None, hog=0, unlisted=0, fault=None, seconds_later=0, **of_hog):
    """Return the causes on an 80 GiB GPU. Sizes are in GiB, and `bob` is a lease and its use."""

    sizes = {OWN_PID: used, 2: bob[1] if bob else 0, 3: hog}
    older = {"name": "python", "user": "ann", "start_time": {"seconds": 1}}
    processes = [
        {"pid": pid, "used_bytes": int(size * GIB), **older, **(of_hog if pid == 3 else {})}
        for pid, size in sizes.items()
        if size
    ]
    tenants = [
        {"lease_holder": holder, "leased_bytes": size * GIB, "used_bytes": int(use * GIB)}
        for holder, size, use in [("me", leased, used), *([("bob", *bob)] if bob else [])]
    ]
    in_all = int((sum(sizes.values()) + unlisted) * GIB)
    gpu = {
        "uuid": "GPU-0",
        "memory": {"total_bytes": 80 * GIB, "used_bytes": in_all, "free_bytes": 80 * GIB - in_all},
        "health": {"conditions": [{"code": fault}] if fault else []},
        "processes": processes,
        "sharing": {"tenants": tenants},
    }
    job = LeasedJob("me", HeldLease(("GPU-0",)), leased * GIB, START, {OWN_PID})
    incidents, snapshot = Incidents(job), Snapshot(gpus=[gpu])
    incidents.add(snapshot, device_views(snapshot, job), START)
    incidents.add(Snapshot(), [], START + seconds_later)
    return incidents.possible_causes(START + seconds_later)


BOB = "bob used 53,248 MiB of GPU 0, but leased 20,480 MiB"
HOG = "python of ann (PID 3) used 61,440 MiB of GPU 0 without a lease"
OWN = "it used 78,848 MiB of GPU 0, but leased 8,192 MiB"
UNLISTED = "processes that the driver does not list used 61,440 MiB of GPU 0"
BROWSER = {"hog": 1, "graphics_only": True}


@pytest.mark.parametrize(
    ("leased", "used", "others", "words"),
    [
        (8, 1, {"bob": (2, 2.01)}, ""),
        (8, 1, {"bob": (20, 52)}, ""),
        (8, 20, {}, ""),
        (8, 4, {"hog": 60}, ""),
        (76, 75, {"bob": (2, 2.01)}, ""),
        (8, 77, {"bob": (2, 2.01)}, OWN),
        (40, 4, {"bob": (20, 52)}, BOB),
        (
            20,
            27,
            {"bob": (20, 52)},
            f"{BOB}, or because it used 27,648 MiB of GPU 0, but leased 20,480 MiB",
        ),
        (40, 4, {"bob": (20, 52), "seconds_later": RECENT_SECONDS}, BOB),
        (40, 4, {"bob": (20, 52), "seconds_later": RECENT_SECONDS + 1}, ""),
        (40, 4, {"hog": 60}, HOG),
        (40, 4, {"hog": 60, "bob": (2, 2.01)}, HOG),
        (40, 4, {"unlisted": 60}, UNLISTED),
        (0, 78.5, BROWSER, ""),
        (0, 4, {**BROWSER, "intruder": True}, ""),
        (0, 4, {"fault": "NVLINK_DOWN"}, "a leased GPU had a fault (NVLINK_DOWN)"),
        (0, 4, {"fault": "NVLINK_DOWN", "seconds_later": RECENT_SECONDS + 1}, ""),
        (0, 4, {"fault": "CORDONED"}, ""),
        (0, 4, {"fault": "THERMAL_SLOWDOWN"}, ""),
    ],
)
def test_what_is_blamed(leased, used, others, words):
    assert causes(leased, used, **others) == words
