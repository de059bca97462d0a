"""The rules by which leases count in the totals by user, for the terminal and the page alike."""

import pytest

from gpustat_svc.cli.render.fleet import FleetView, user_lines
from gpustat_svc.web import page_data
from tests.cli.leased_nodes import HOUR, gb10, gpu, lease, mig, node, process, rendered, squeezed
from tests.double.machine import GIB

POD = {"pod_namespace": "ml", "pod_name": "train"}
OLD = 9 * HOUR  # A process of this age began before the leases.
DENIED = [{"field": "processes", "reason": "MISSING_REASON_DENIED"}]


def used(size):
    return {"total_bytes": 80 * GIB, "reserved_bytes": 0, "used_bytes": size * GIB}


# Each case has a GPU, and for each owner the GiB that it holds and the GiB of those that are idle.
CASES = {
    "an unused lease": (gpu(lease("ada", 20, 0, idle=HOUR)), {"ada": (20, 20)}),
    "a short pause": (gpu(lease("ada", 20, 0, idle=299)), {"ada": (20, 0)}),
    "a process within its lease": (gpu(lease("ada", 20, 5), process("ada", 5)), {"ada": (20, 0)}),
    "an overrun": (gpu(lease("ada", 20, 52), process("ada", 52)), {"ada": (52, 0)}),
    "an idle process in an idle lease": (
        gpu(lease("ada", 20, 5, idle=HOUR), process("ada", 5, idle=HOUR)),
        {"ada": (20, 20)},
    ),
    "an idle process in a busy lease": (
        gpu(lease("ada", 20, 8), process("ada", 5, idle=HOUR), process("ada", 3)),
        {"ada": (20, 5)},
    ),
    "a process beside its user's lease": (
        gpu(lease("ada", 20, 5), process("ada", 5), process("ada", 7)),
        {"ada": (27, 0)},
    ),
    "two leases, of which one overruns": (
        gpu(lease("ada", 20, 0), lease("ada", 10, 15), process("ada", 15)),
        {"ada": (35, 0)},
    ),
    "another user's process under the lease": (
        gpu(lease("ada", 20, 5), process("root", 5)),
        {"ada": (15, 0), "root": (5, 0)},
    ),
    "a process of unknown size": (
        gpu(lease("ada", 20), process("ada", None)),
        {"ada": (">= 20", 0)},
    ),
    "memory that no listed process has": (
        gpu(process("ada", 5), memory=used(25)),
        {"ada": (5, 0), "unknown": (20, 0)},
    ),
    "processes that are denied": (gpu(memory=used(25), missing=DENIED), {"unknown": (25, 0)}),
    "denied processes and unknown memory": (
        gpu(memory=None, missing=DENIED),
        {"unknown": (None, 0)},
    ),
    "a process of unknown size beside used memory": (
        gpu(process("ada", None), memory=used(25)),
        {"ada": (None, 0), "unknown": (25, 0)},
    ),
    "unlisted memory within a lease": (gpu(lease("ada", None), memory=used(25)), {"ada": (80, 0)}),
    "an older driver's reserve": (gpu(memory={"total_bytes": 80 * GIB, "used_bytes": GIB}), {}),
    "a desktop without listed processes": (gpu(memory=used(1), sharing={"idle": True}), {}),
    "file cache": (gpu(memory=used(25), unified_memory={"file_cache_bytes": 25 * GIB}), {}),
    "unlisted memory on one MIG device": (
        gpu(
            process("ada", 4, mig_uuid="MIG-1"),
            memory=used(12),
            mig_devices=[mig(1, used=4), mig(2, used=7)],
        ),
        {"ada": (4, 0), "unknown": (7, 0)},
    ),
    "a whole GPU": (gpu(lease("ada", None, 5), process("ada", 5)), {"ada": (80, 0)}),
    "a GPU in exclusive mode": (gpu(lease("ada", 1, 0, whole_device=True)), {"ada": (80, 0)}),
    "a whole GPU of unknown size": (gpu(lease("ada", None), memory=None), {"ada": (None, 0)}),
    "an intruder": (
        gpu(lease("ada", None, 0, idle=HOUR), process("bo", 5, intruder=True)),
        {"ada": (80, 80), "bo": (5, 0)},
    ),
    "a whole GB10": (gb10(lease("ada", None, 5), process("ada", 5)), {"ada": (120, 0)}),
    "a pod's lease": (
        gpu(lease(None, 20, 5, workload=POD), process(None, 5, workload=POD)),
        {"pod ml/train": (20, 0)},
    ),
    "an unknown owner, and a later process": (
        gpu(lease(None, 20), process("bo", 5)),
        {"sweep": (15, 0), "bo": (5, 0)},
    ),
    "an unknown owner, and an earlier process": (
        gpu(lease(None, 20), process("bo", 5, age=OLD)),
        {"sweep": (20, 0), "bo": (5, 0)},
    ),
    "an unknown owner, and the process of another lease": (
        gpu(lease(None, 20), lease("bo", 10, 5), process("bo", 5)),
        {"sweep": (20, 0), "bo": (10, 0)},
    ),
    "two unknown owners, and one process": (
        gpu(lease(None, 20), lease(None, 20), process("bo", 5)),
        {"sweep": (35, 0), "bo": (5, 0)},
    ),
    "an unknown process within a lease": (
        gpu(lease("ada", None), process(None, 60, age=None, idle=HOUR)),
        {"ada": (80, 60)},
    ),
    "an unknown process beyond a lease": (
        gpu(lease(None, 20), process(None, 30, age=None)),
        {"sweep": (20, 0), "unknown": (10, 0)},
    ),
    "another server's lease": (
        gpu(lease(None, None, holder="another server"), process("bo", 5, age=OLD)),
        {"another server": (75, 0), "bo": (5, 0)},
    ),
    "omitted leases": (
        gpu(lease(None, 30, 5, holder="9 more", omitted_lease_count=9), process("bo", 5)),
        {"omitted leases": (25, 0), "bo": (5, 0)},
    ),
    "leases of MIG devices": (
        gpu(
            process("ada", 4, mig_uuid="MIG-3"),
            mig_devices=[mig(1, lease("ada", None, 0)), mig(2, lease("ada", 6, 0)), mig(3)],
        ),
        {"ada": (20, 0)},
    ),
    "MIG devices that share their memory": (
        gpu(mig_devices=[mig(1, lease("ada", None), uuid=uuid) for uuid in ("MIG-a", "MIG-b")]),
        {"ada": (10, 0)},
    ),
    "a second lease of the same holder on a MIG device": (
        gpu(lease(None, 8, 0), mig_devices=[mig(1, lease(None, None, age=60))]),
        {"sweep": (18, 0)},
    ),
    "MIG mode under a lease": (
        gpu(lease("ada", None, 0), mig_devices=[mig(n, lease(None, None)) for n in (1, 2)]),
        {"ada": (80, 0)},
    ),
}


@pytest.mark.parametrize(("device", "expected"), CASES.values(), ids=CASES)
def test_the_terminal_and_the_page_count_each_byte_once(device, expected):
    def words(size):
        return "-" if size is None else f"{size}.0 GiB"

    nodes = [node(device)]
    rows = squeezed("\n".join(line.plain for line in user_lines(nodes, nodes)[2:]))
    assert sorted(rows) == sorted(
        f"{owner} 1 {words(size)} {words(idle) + ' ' if idle else ''}alpha"
        for owner, (size, idle) in expected.items()
    )
    on_page = {}
    for total in page_data.totals(nodes)["owner"]:
        size = total["bytes"] and total["bytes"] // GIB
        size = f">= {size}" if total["isPartial"] and size else size
        on_page[total["name"]] = size, total["idleBytes"] / GIB
    assert on_page == expected


def test_a_user_with_only_leases_has_totals_over_all_nodes():
    idle = gpu(lease("ada", None, 0, idle=HOUR))
    nodes = [
        node(idle, idle, gpu()),
        node(gpu(lease("ada", 8, 0), lease("ada", 2, 0)), name="beta"),
    ]
    assert rendered(FleetView(nodes, nodes))[-2:] == [
        "User GPUs Memory Idle Nodes",
        "ada 3 170.0 GiB 160.0 GiB alpha, beta",
    ]
