"""`show` and `queue` say so where a figure or a list is not the whole."""

from gpustat_client import NodeState
from gpustat_svc.cli.render.fleet import FleetView, queues_view, waiter_lines
from gpustat_svc.cli.render.snapshot import SnapshotView
from gpustat_svc.cli.snapshots import SELECTION_NOTE, print_nodes, print_snapshot
from gpustat_svc.model.usage_filter import UsageFilter
from gpustat_svc.v1.snapshot_pb2 import Snapshot
from tests.cli.leased_nodes import HOUR, gpu, node, process, rendered, snapshot, squeezed
from tests.double.machine import GIB
from tests.harness import run

BUSY = {"idle": False}


def test_idle_for_shows_whole_totals_and_counts_what_it_shows(capsys):
    devices = gpu(process("ada", 5, idle=HOUR), process("bo", 9)), gpu(process("ada", 70))
    print_nodes([node(*devices)], UsageFilter(None, HOUR), as_json=False)
    lines = squeezed(capsys.readouterr().out)
    assert lines[0].endswith(" 1 of 2 shown")
    start = lines.index("1 of 2 users, with their totals over all GPUs.")
    assert lines[start + 2 : start + 4] == ["ada 2 75.0 GiB 5.0 GiB alpha", ""]


def test_the_memory_of_a_filtered_neighbour_is_not_called_unknown(capsys):
    device = gpu(process("ada", 5), process("bo", 60), sharing=BUSY)
    print_nodes([node(device)], UsageFilter("ada"), as_json=False)
    print_snapshot(snapshot(device), UsageFilter("ada"), as_json=False)
    assert "unknown" not in capsys.readouterr().out


def test_memory_that_no_listed_process_has_is_shown():
    memory = {"total_bytes": 80 * GIB, "used_bytes": 25 * GIB}
    nodes = [node(device := gpu(process("ada", 5), memory=memory, sharing=BUSY))]
    assert rendered(FleetView(nodes, nodes))[4].endswith(" ada 5Gi, unknown 20Gi")
    assert "GPU 0: the listed processes do not account for 20,480 MiB." in rendered(
        SnapshotView(snapshot(device))
    )


def test_totals_name_the_nodes_that_they_lack():
    nodes = [node(gpu(process("ada", 5))), NodeState("beta:50051", "stale")]
    assert "The use of beta is unknown, and not counted." in rendered(FleetView(nodes, nodes))


def test_nothing_is_said_to_be_empty_while_holders_may_return():
    (recovering := node(gpu(sharing={"idle": True}))).snapshot.recovering = True
    assert rendered(queues_view([recovering]))[1].endswith("leases and waiters may be missing.")
    assert rendered(FleetView([recovering], [recovering]))[0] == "1 node 1 GPU, 0 free, 1 unknown"


def test_totals_and_rows_say_that_leases_may_be_missing_while_holders_may_return():
    nodes = [node(gpu(process("ada", 5)), gpu(sharing={"idle": True}))]
    nodes[0].snapshot.recovering = True
    lines = rendered(FleetView(nodes, nodes), 80)
    assert lines[5].endswith(" unknown")
    assert "Leases on alpha may be missing." in lines


def test_a_filter_by_user_counts_what_may_be_that_users():
    denied = gpu(missing=[{"field": "processes"}])
    assert UsageFilter("ada").notes([snapshot(denied, gpu(process(None, 5)), gpu())]) == [
        "GPUs that are left out because their use is unknown: 1.",
        "Processes that are left out because their user is unknown: 1.",
    ]


def test_a_filtered_queue_counts_the_waiters_that_it_could_not_search():
    (long := node(gpu())).snapshot.MergeFrom(Snapshot(waiters=[{}] * 20, waiter_count=25))
    assert [line.plain for line in waiter_lines([long], [])] == [
        "The nodes do not name 5 more waiters."
    ]


def test_options_that_make_the_servers_leave_out_gpus_get_a_note(simulated, closed_port):
    servers = ("--server", f"{simulated.address},{closed_port}")
    assert run("show", *servers).stderr == ""
    for options in (("--devices", "0"), ("--max-utilization", "0"), ("--healthy",)):
        assert SELECTION_NOTE in run("show", *servers, *options).stderr
