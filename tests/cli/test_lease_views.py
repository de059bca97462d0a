"""How leases are filtered and marked in `show`, `queue`, `watch` and `events`, in-process."""

import io
import json

import pytest
from rich.console import Console

from gpustat_svc.cli.render.fleet import FleetView, queues_view
from gpustat_svc.cli.render.snapshot import SnapshotView
from gpustat_svc.cli.render.tenants import queue_view
from gpustat_svc.cli.snapshots import print_nodes, print_snapshot
from gpustat_svc.cli.watch.content import Content
from gpustat_svc.model.events import describe_event
from gpustat_svc.model.usage_filter import UsageFilter
from gpustat_svc.v1.events_pb2 import EVENT_KIND_LEASE, Event
from gpustat_svc.web.recent_events import is_routine
from tests.cli.leased_nodes import (
    HOUR,
    gb10,
    gpu,
    lease,
    mig,
    node,
    process,
    rendered,
    snapshot,
    squeezed,
)
from tests.double.machine import GIB
from tests.lab import UNSAFE_NAME

SHARED = (
    gpu(lease("ada", 8, 0, idle=2 * HOUR), lease("bo", 20, 5, holder="fit"), process("bo", 5)),
    gpu(mig_devices=[mig(1, lease("ada", None, 0, idle=20, holder="eval"))]),
    gpu(lease("bo", None, 0, idle=HOUR, holder="notes")),
    gpu(),
)
MARKED = (
    gpu(lease("ada", 20, 52, holder="greedy"), process("ada", 52)),
    gpu(lease("ada", None, 0, holder="owner"), process("bo", 5, intruder=True)),
    gpu(lease(None, 8, linger=250, holder="scheduler")),
    gpu(lease("ada", 1, 5, whole_device=True, holder="exclusive"), process("ada", 5)),
)


def holders_in(device):
    tenants = device.get("sharing", {}).get("tenants", [])
    below = [name for each in device.get("mig_devices", []) for name in holders_in(each)]
    return [tenant["lease_holder"] for tenant in tenants] + below


@pytest.mark.parametrize(
    ("wanted", "holders"),
    [
        (UsageFilter("ada"), {0: ["sweep"], 1: ["eval"]}),
        (UsageFilter("bo"), {0: ["fit"], 2: ["notes"]}),
        (UsageFilter(None, HOUR), {0: ["sweep"], 2: ["notes"]}),
        (UsageFilter("ada", HOUR + 1), {0: ["sweep"]}),
        (UsageFilter("sweep"), {}),
    ],
)
def test_the_filter_keeps_only_the_matching_leases_and_their_gpus(capsys, wanted, holders):
    print_snapshot(snapshot(*SHARED), wanted, as_json=True)
    print_nodes([node(*SHARED)], wanted, as_json=True)
    one, many = (json.loads(line)["snapshot"] for line in capsys.readouterr().out.splitlines())
    assert {each["index"]: holders_in(each) for each in one.get("gpus", [])} == holders
    assert many == one


def test_a_filtered_view_says_which_lease_matched_and_its_idle_time(capsys):
    print_snapshot(snapshot(*SHARED), UsageFilter(None, 2 * HOUR), as_json=False)
    assert squeezed(capsys.readouterr().out)[-1] == "8,192 MiB 0 MiB sweep, user ada, idle 2h"
    print_nodes([node(*SHARED)], UsageFilter("ada"), as_json=False)
    assert squeezed(output := capsys.readouterr().out)[-6:] == [
        "User GPUs Memory Idle Nodes",
        "ada 2 18.0 GiB 8.0 GiB alpha",
        "",
        "Node GPU User Leased Held Idle Lease",
        "alpha 0 ada 8,192 MiB 3h 2h sweep",
        "alpha 1 1g.10gb ada whole 3h 20s eval",
    ]
    assert "fit" not in output


def test_a_filter_hides_a_neighbours_lease_but_not_the_marks_of_the_gpu(capsys):
    print_snapshot(snapshot(*MARKED), UsageFilter("bo"), as_json=False)
    print_nodes([node(*MARKED)], UsageFilter("bo"), as_json=False)
    output = capsys.readouterr().out
    one, many = (line for line in squeezed(output) if "H100" in line)
    assert one.endswith(" leased, intruder")
    assert many.endswith(" intruder, leased, bo 5Gi")
    assert "owner" not in output


@pytest.mark.parametrize(
    ("wanted", "counts"),
    [
        (UsageFilter(), {}),
        (UsageFilter("ada"), {("Leases", "user"): 11}),
        (UsageFilter(None, HOUR), {("Processes", "utilization"): 1, ("Leases", "utilization"): 11}),
        (UsageFilter("bo", HOUR), {("Leases", "utilization"): 10, ("Leases", "user"): 1}),
    ],
)
def test_what_is_left_out_for_an_unknown_value_is_counted(wanted, counts):
    on_two_gpus = lease(None, None, holder="remote")
    devices = (
        gpu(lease("ada", 8, 5), process("ada", 5, sm_percent=None)),
        gpu(lease("bo", 8, 5, holder="busy"), process("bo", 5)),
        gpu(lease("bo", None, holder="intruded"), process("cy", 5, intruder=True)),
        gpu(on_two_gpus),
        gpu(on_two_gpus, mig_devices=[mig(1, on_two_gpus)]),
        gpu(lease(None, 8, 0, idle=HOUR, holder="idle")),
        gpu(lease(None, 8, 0, holder="9 more", omitted_lease_count=9)),
    )
    assert wanted.notes([snapshot(*devices)]) == [
        f"{things} that are left out because their {value} is unknown: {count}."
        for (things, value), count in counts.items()
    ]


def test_watch_finds_a_lease_by_its_user_and_lists_what_the_options_keep():
    nodes, content = [node(*SHARED), node(gpu(), name="beta")], Content()

    def body(wanted):
        page = content.page(nodes, wanted, Console(file=io.StringIO(), width=120))
        return squeezed("\n".join(line.plain for line in page.body))

    assert body(UsageFilter(None, 2 * HOUR))[-1] == "alpha 0 ada 8,192 MiB 3h 2h sweep"
    content.filter_text = "ada"
    assert [line[0] for line in body(UsageFilter()) if "H100" in line] == ["0", "1"]


def test_piped_show_has_each_mark_in_words():
    lines = rendered(SnapshotView(snapshot(*MARKED)))
    marks = [line[line.index("leased") :] for line in lines if "H100" in line]
    assert marks == ["leased, overrun", "leased, intruder", "leased, lingering (4m left)", "leased"]
    assert {
        "20,480 MiB 53,248 MiB greedy, overrun by 32,768 MiB",
        "8,192 MiB - scheduler, lingering (4m left)",
        "whole 5,120 MiB exclusive",
        "1 100 bo 5,120 MiB 50% train (intruder)",
    } <= set(lines)


def test_a_narrow_terminal_has_one_word_for_a_gpu_and_keeps_its_numbers():
    lines = rendered(SnapshotView(snapshot(*MARKED), {}), columns=72)
    assert [line.split()[4:9:4] for line in lines if "healthy" in line] == [
        ["52.0/80.0", "overrun"],
        ["5.0/80.0", "intruder"],
        ["0.0/80.0", "lingering"],
        ["5.0/80.0", "leased"],
    ]


def test_the_view_of_many_nodes_marks_a_gpu_for_its_mig_devices_too():
    devices = [mig(1, lease("ada", 2, 3)), mig(2, lease("bo", 2, linger=-5))]
    nodes = [node(*MARKED, gpu(process("ada", 3, mig_uuid="MIG-1"), mig_devices=devices))]
    lines = rendered(FleetView(nodes, nodes))
    assert [line.rpartition(" - ")[2] for line in lines if "H100" in line] == [
        "overrun, leased, ada 52Gi",
        "intruder, leased, bo 5Gi, owner",
        "lingering (4m left), leased, scheduler",
        "ada 5Gi, leased",
        "overrun, lingering (0s left), ada 3Gi, sweep, MIG: 0 of 2 free",
    ]


def test_queue_marks_a_lease_once_whichever_of_its_gpus_overruns():
    in_mig_mode = gpu(
        lease("bo", None, linger=90, age=60), mig_devices=[mig(1, lease(None, None, age=60))]
    )
    devices = gpu(lease("ada", 8, 1)), gpu(lease("ada", 8, 9)), in_mig_mode
    rows = [
        "0,1 8,192 MiB 3:00:00 sweep, overrun by 1,024 MiB",
        "2 whole 1:00 sweep, lingering (1m left)",
    ]
    assert rendered(queue_view(snapshot(*devices)))[1:4] == [*rows, ""]
    assert rendered(queues_view([node(*devices)]))[2:4] == rows


def test_a_leases_user_stays_text(capsys):
    device = gpu(lease(UNSAFE_NAME, 8, 0, idle=HOUR))
    print_snapshot(snapshot(device), UsageFilter(None, 1), as_json=False)
    print_nodes([node(device)], UsageFilter(None, 1), as_json=False)
    assert capsys.readouterr().out.count(r"<img src=x>[red]\x1b]0;x\x07") == 3


def test_a_gb10_shows_the_hosts_memory_as_such_and_what_is_left_to_lease():
    device = gb10()
    device.sharing.available_bytes = 96 * GIB
    assert rendered(SnapshotView(snapshot(device)))[-3:] == [
        "0 H100 healthy host 20.0/120.0 - - -",
        "",
        "GPU 0 uses the host's memory. Available to lease: 98,304 MiB",
    ]
    nodes = [node(device)]
    assert rendered(FleetView(nodes, nodes), 80)[-1] == "0 H100 host 20.0/120.0 - - 96Gi to lease"
    device.unified_memory.ClearField("available_bytes")
    assert "0 H100 healthy host - - - -" in rendered(SnapshotView(snapshot(device)))


@pytest.mark.parametrize(
    ("code", "words", "routine"),
    [
        (
            "LEASE_OVERRUN",
            "Under the lease: train (PID 100, user bo, job 7, peak 1,024 MiB)",
            False,
        ),
        ("LEASE_INTRUDED", "Outside the lease: 1,024 MiB, job 7", False),
        ("LEASE_GRANTED", "On the GPU: train (PID 100, user bo, job 7, peak 1,024 MiB)", True),
    ],
)
def test_a_warning_about_a_lease_describes_its_processes_and_is_not_routine(code, words, routine):
    processes = [process("bo", 1, workload={"slurm_job_id": "7"})]
    event = Event(kind=EVENT_KIND_LEASE, code=code, message="So.", processes=processes)
    assert describe_event(event) == f"So. {words}."
    assert is_routine(event) == routine
