"""The table of what counts as a job, and what as a desktop."""

import pytest

from gpustat_svc.agent.leases.account import Account, Reservation
from gpustat_svc.agent.leases.platform import Platform
from gpustat_svc.agent.tenants.attribution.owners import Attribution
from gpustat_svc.agent.tenants.replicas.monitor import Placements
from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.double.machine import GIB, MIB

IDLE, BUSY, UNKNOWN = "idle", "busy", "unknown"
WSL = Platform(is_wsl=True)


def process(name, mib, lists, **fields):
    """Return a process in these lists, written as nvidia-smi does. A size of None is unknown."""
    used = None if mib is None else mib * MIB
    return dict(
        name=name, used_bytes=used, graphics="G" in lists, graphics_only=lists == "G", **fields
    )


def missing(field, reason):
    return {"missing": [{"field": field, "reason": f"MISSING_REASON_{reason}"}]}


def account(processes=(), unlisted=0, percent=40, reserved=0, platform=None, **fields):
    used = sum(each["used_bytes"] or 0 for each in processes) + unlisted * MIB
    fields = {
        "memory": {"total_bytes": 80 * GIB, "reserved_bytes": reserved, "used_bytes": used},
        "utilization": {"gpu_percent": percent},
        "health": {"state": pb.HEALTH_STATE_HEALTHY},
        "processes": [{"pid": pid, **each} for pid, each in enumerate(processes)],
    } | fields
    gpu = pb.Gpu(**fields)
    owners = {p.pid: Attribution((("process", p.pid),)) for p in gpu.processes}
    return Account(gpu, [gpu], owners, Placements(), platform or Platform())


KWIN, XORG = process("kwin_wayland", 25, "C+G"), process("Xorg", 400, "G")
HEADLESS_XORG, CHROMIUM = process("Xorg", 4, "G"), process("chromium", 183, "C+G")
XWAYLAND_ON_WSL = process("Xwayland", None, "G")
NAMES_LATE = missing("processes.name", "TIMED_OUT")
NO_UTILIZATION = {"percent": None, **missing("utilization.gpu_percent", "FAILED")}
GB10 = {"memory": None, "unified_memory": {"total_bytes": 120 * GIB, "available_bytes": 90 * GIB}}
IN_A_JOB = {"workload": {"slurm_job_id": "7"}}
EXCLUSIVE = {"compute_mode": pb.COMPUTE_MODE_EXCLUSIVE_PROCESS}

CASES = {
    "nothing": (IDLE, [], {}),
    "utilization alone": (IDLE, [], {"percent": 100}),
    "too little for a context": (IDLE, [], {"unlisted": 256, "percent": 100}),
    "enough for a context": (BUSY, [], {"unlisted": 257}),
    "a headless Xorg": (IDLE, [HEADLESS_XORG], {"percent": 100}),
    "a headless Xorg makes no desktop": (BUSY, [HEADLESS_XORG], {"unlisted": 400}),
    "nor does a nameless one": (BUSY, [process("", 4, "G")], {"unlisted": 400}),
    "a compositor on a second GPU": (IDLE, [process("gnome-shell", 3, "C+G")], {}),
    "a browser without a desktop": (BUSY, [HEADLESS_XORG, CHROMIUM], {}),
    "a headless renderer": (BUSY, [process("render", 300, "G")], {}),
    "a small one at work": (BUSY, [process("render", 100, "G")], {"percent": 50}),
    "KDE": (IDLE, [KWIN], {"unlisted": 259}),
    "KDE on NixOS": (IDLE, [process(".kwin_wayland-w", 25, "C+G")], {"unlisted": 259}),
    "KDE and a browser": (IDLE, [KWIN, CHROMIUM], {"unlisted": 259}),
    "a full allowance": (IDLE, [XORG, CHROMIUM], {"unlisted": 841}),
    "an exceeded allowance": (BUSY, [XORG, CHROMIUM], {"unlisted": 842}),
    "many small programs": (BUSY, [XORG, *[CHROMIUM] * 6], {}),
    "a large display server": (IDLE, [process("Xorg", 6144, "G")], {}),
    "one that also computes": (BUSY, [process("kwin_wayland", 6144, "C+G")], {}),
    "a busy display server": (IDLE, [XORG | {"sm_percent": 45}], {}),
    "a name that only begins like one": (BUSY, [process("Xorg-train", 6144, "G")], {}),
    "a display server's name on CUDA": (BUSY, [process("Xorg", 100, "C")], {}),
    "a large program": (BUSY, [KWIN, process("blender", 6144, "C+G")], {}),
    "a large program that only draws": (BUSY, [KWIN, process("blender", 6144, "G")], {}),
    "a small CUDA program": (BUSY, [KWIN, process("a.out", 1, "C")], {}),
    **{
        f"{name} in {lists}": (BUSY, [KWIN, process(name, 50, lists)], {})
        for name in ("python3.12", "pt_main_thread", "julia", "train.py", "ray::Worker")
        for lists in ("G", "C+G")
    },
    "a Slurm job's program": (BUSY, [KWIN, CHROMIUM | IN_A_JOB], {}),
    "a program that keeps the SMs busy": (BUSY, [KWIN, CHROMIUM | {"sm_percent": 20}], {}),
    "one that hardly does": (IDLE, [KWIN, CHROMIUM | {"sm_percent": 5}], {}),
    "a small unlisted job at work": (BUSY, [KWIN], {"unlisted": 700, "percent": 50}),
    "a failed utilization on a desktop": (UNKNOWN, [KWIN], {"unlisted": 700, **NO_UTILIZATION}),
    "a failed utilization elsewhere": (IDLE, [HEADLESS_XORG], NO_UTILIZATION),
    "a context in exclusive mode": (BUSY, [XORG, CHROMIUM], EXCLUSIVE),
    "no context in exclusive mode": (IDLE, [XORG], EXCLUSIVE),
    "a nameless display server": (IDLE, [process("", 1500, "G")], {"unlisted": 400}),
    "too large to be one": (BUSY, [process("", 6144, "G")], {}),
    "a nameless renderer at work": (BUSY, [process("", 1500, "G")], {"percent": 90}),
    "a nameless program that computes": (BUSY, [XORG, process("", 183, "C+G")], {}),
    "a name that is yet to come": (UNKNOWN, [process("", 400, "G")], NAMES_LATE),
    "that of a headless Xorg": (IDLE, [process("", 4, "G")], NAMES_LATE),
    "an old driver's reserve": (IDLE, [], {"unlisted": 1280, "reserved": None}),
    "more than that": (BUSY, [XORG], {"unlisted": 1281, "reserved": None}),
    "Windows": (IDLE, [XWAYLAND_ON_WSL], {"unlisted": 1024, "platform": WSL}),
    "a job beside it": (BUSY, [XWAYLAND_ON_WSL], {"unlisted": 6144, "platform": WSL}),
    "a job without a size": (BUSY, [process("a.out", None, "C")], {"platform": WSL}),
    "a larger allowance": (IDLE, [], {"unlisted": 2880, "platform": Platform(3 * GIB)}),
    "it excuses no CUDA": (BUSY, [process("a.out", 1, "C")], {"platform": Platform(3 * GIB)}),
    "no allowance": (BUSY, [KWIN], {"platform": Platform(0)}),
    "it spares a display server": (IDLE, [XORG], {"platform": Platform(0)}),
    "a GB10's host programs": (IDLE, [XORG, CHROMIUM], GB10),
    "a GB10 at work": (BUSY, [], {"percent": 50, **GB10}),
    "any GPU without memory at work": (BUSY, [], {"percent": 50, "memory": None}),
    "file cache": (
        IDLE,
        [],
        {"unlisted": 20_480, "unified_memory": {"file_cache_bytes": 20 * GIB}},
    ),
    "more than it": (
        BUSY,
        [],
        {"unlisted": 21_000, "unified_memory": {"file_cache_bytes": 20 * GIB}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_idle(case):
    expected, processes, details = CASES[case]
    made = account(processes, **details)
    made.write_sharing(None, MIB)
    sharing = made.gpu.sharing
    assert ((IDLE if sharing.idle else BUSY) if sharing.HasField("idle") else UNKNOWN) == expected
    assert made.is_unused == (expected == IDLE)


def test_a_desktop_is_no_job_beside_one_or_under_a_lease():
    made = account([KWIN, XORG, CHROMIUM, process("python", 6144, "C")], unlisted=6144, percent=99)
    assert list(map(made.is_job, made.processes)) == [False, False, False, True]
    leased = account([KWIN])
    leased.add_lease(Reservation(None, "sweep"), "")
    assert (leased.is_unused, leased.occupant()) == (True, "a lease of sweep")


def test_a_requester_is_not_in_its_own_way_but_its_unknown_size_hides_nobody():
    own = Reservation(None, owner=("process", 0))
    notebook = [process("python", 6144, "C"), KWIN]
    assert account(notebook, unlisted=259, percent=99).occupant(own) == ""
    assert "does not list" in account(notebook, unlisted=6144).occupant(own)
    on_wsl = account([process("python", None, "C")], unlisted=6144, platform=WSL)
    assert on_wsl.occupant(own).startswith("a process whose memory the driver does not report")


@pytest.mark.parametrize(
    ("processes", "details", "is_named"),
    [
        ([XORG], {"unlisted": 1200}, True),
        ([process("kwin_wayland", 12, "C+G")], {"unlisted": 259}, True),
        ([XORG, process("firefox", 1200, "G")], {}, True),
        ([XORG, *[CHROMIUM] * 6], {}, True),
        ([], {"unlisted": 2500, "platform": WSL}, True),
        ([], {"unlisted": 2500}, False),
        ([XORG, process("firefox", 1200, "G"), process("a.out", 1, "C")], {}, False),
    ],
)
def test_the_option_is_named_where_a_desktop_may_need_more(processes, details, is_named):
    occupant = account(processes, **details).occupant()
    assert occupant
    assert ("--idle-memory" in occupant) == is_named


@pytest.mark.parametrize(
    ("details", "words"),
    [
        ({"unlisted": 300}, "Xorg (PID 0)"),
        ({"unlisted": 70_000}, "a process that the driver does not list"),
        (GB10, "the host"),
        ({"unlisted": 20_480, "unified_memory": {"file_cache_bytes": 20 * GIB}}, "file cache"),
    ],
)
def test_the_largest_user_need_not_be_listed(details, words):
    platform = Platform(driver_version="550.54")  # This driver cannot free the file cache.
    assert account([XORG], platform=platform, **details).largest_user().endswith(words)


def test_file_cache_never_takes_the_place_of_a_listed_process():
    cache = {"unified_memory": {"file_cache_bytes": 20 * GIB}}
    platform = Platform(driver_version="570.86")
    made = account([process("a.out", 10_240, "C")], unlisted=1024, platform=platform, **cache)
    assert made.available_bytes == 70 * GIB
