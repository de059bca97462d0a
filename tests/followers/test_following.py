"""`events --follow`, on real servers."""

import json
import signal

import pytest

from gpustat_svc.cli.events.selection import SeverityFilter
from gpustat_svc.v1.events_pb2 import EVENT_KIND_HEALTH, Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR
from tests.cli.test_closed_output import status_of
from tests.followers.patches import notice_outages_quickly
from tests.harness import TIMEOUT_SECONDS, eventually, free_port, refused, run
from tests.state.test_watch_events import raise_xid


def test_it_follows_many_nodes_and_says_nothing_of_a_restart(lab, follow):
    alpha, beta = lab.machines["alpha"], lab.machines["beta"]
    following = follow("--server", lab.addresses, "--since", "1h")
    raise_xid(beta, lab.servers["beta"], 13, index=3)
    following.wait_for("beta +GPU 3  XID_13")
    lab.restart("beta")
    raise_xid(beta, lab.servers["beta"], 31)
    following.wait_for("beta +GPU 0  XID_31")
    raise_xid(alpha, lab.servers["alpha"], 43)
    following.wait_for("alpha +GPU 0  XID_43")
    assert (following.codes, following.stderr) == (["XID_13", "XID_31", "XID_43"], "")
    following.process.send_signal(signal.SIGINT)
    assert following.process.wait(TIMEOUT_SECONDS) == 130


def test_without_since_it_repeats_no_old_news(machine, serve, follow):
    raise_xid(machine, server := serve(), 13)
    following = follow("--server", server.address)

    def has_heard():
        with server.client.lease("1GiB"):
            return following.codes

    assert "XID_13" not in eventually(has_heard)


@pytest.mark.parametrize("how", ["down", "frozen", "never there"])
def test_a_node_that_stays_away_is_reported_once_and_so_is_its_return(machine, serve, follow, how):
    address = f"127.0.0.1:{free_port()}"
    options = ("--server", address, "--since", "1h")
    if how == "never there":
        following = follow(*options, patch=notice_outages_quickly)
    else:
        raise_xid(machine, server := serve("--listen", address), 13)
        (following := follow(*options, patch=notice_outages_quickly)).wait_for("XID_13")
        server.process.send_signal(signal.SIGSTOP) if how == "frozen" else server.stop()
    try:
        following.wait_for("NODE_UNREACHABLE")
    finally:
        if how == "frozen":
            server.process.send_signal(signal.SIGCONT)
    raise_xid(machine, server if how == "frozen" else serve("--listen", address), 31)
    following.wait_for("XID_31")
    codes = [code for code in following.codes if code != "XID_13"]
    assert codes == ["NODE_UNREACHABLE", "NODE_REACHABLE", "XID_31"]


def test_json_has_errors_and_says_that_events_were_dropped(machine, serve, follow):
    options = ("--no-state", "--listen", address := f"127.0.0.1:{free_port()}")
    raise_xid(machine, server := serve(*options), 13)
    followers = [
        follow("--server", address, "--since", "1h", *more, patch=notice_outages_quickly)
        for more in ([], ["--json"])
    ]
    for each in followers:
        each.wait_for("XID_13")
    server.stop()
    followers[1].wait_for('"error"')
    serve(*options)
    followers[0].wait_for("EVENTS_DROPPED")
    followers[1].wait_for('"dropped".*\n')
    first, failure, back = map(json.loads, followers[1].stdout.splitlines())
    assert {line["server"] for line in (first, failure, back)} == {address}
    assert (first["events"][0]["code"], failure["error"]["status"]) == ("XID_13", "UNAVAILABLE")
    assert back["dropped"]


def test_an_old_node_is_named_and_followed_once_it_is_upgraded(
    machine, serve, follow, release, simulated
):
    old = serve("--listen", address := f"127.0.0.1:{free_port()}", **release)
    assert "is too old" in refused("events", "--follow", "--server", address, status=3)
    following = follow("--server", f"{address},{simulated.address}")
    following.wait_for(f"{address} +node   NODE_TOO_OLD .* is too old")
    old.stop()
    raise_xid(machine, serve("--listen", address), 31)
    following.wait_for("XID_31")
    assert following.stdout.count("NODE_TOO_OLD") == following.stdout.count("NODE_REACHABLE") == 1


def test_it_ends_on_a_bad_device_and_when_nobody_reads(machine, serve):
    raise_xid(machine, server := serve(), 13)
    events = ("events", "--follow", "--since", "1h", "--server", server.address)
    assert "names no visible GPU" in refused(*events, "--devices", 9)
    assert status_of(*events) == 0


def test_a_filter_by_severity_tells_that_a_fault_has_ended(machine, serve, follow):
    raise_xid(machine, server := serve(), 13)
    following = follow("--server", server.address, "--since", "1h", "--severity", "error")
    raise_xid(machine, server, 48, index=1)
    following.wait_for("UNHEALTHY")
    assert run("clear-faults", 1, **machine.environment).returncode == 0
    following.wait_for(" HEALTHY")
    assert sorted(following.codes) == ["FAULTS_CLEARED", "HEALTHY", "UNHEALTHY", "XID_48"]


@pytest.mark.parametrize(
    ("codes", "passed"),
    [
        ("DEGRADED FAULTS_CLEARED HEALTHY", ""),
        ("UNHEALTHY DEGRADED HEALTHY DEGRADED HEALTHY", "UNHEALTHY DEGRADED HEALTHY"),
        ("GPU_MISSING FAULTS_CLEARED FAULTS_CLEARED", "GPU_MISSING FAULTS_CLEARED FAULTS_CLEARED"),
        ("HEALTHY", "HEALTHY"),
    ],
)
def test_the_end_of_a_trouble_passes_unless_its_start_was_left_out(codes, passed):
    passes = SeverityFilter(SEVERITY_ERROR).passes
    kept = [code for code in codes.split() if passes(Event(kind=EVENT_KIND_HEALTH, code=code))]
    assert kept == passed.split()
