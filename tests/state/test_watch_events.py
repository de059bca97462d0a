"""WatchEvents through real servers: each event comes once, or the stream says that it is lost."""

import sqlite3
import time
from contextlib import closing

import pytest

from gpustat_client import AsyncClient, Client, GpuStatsError, InvalidRequestError
from gpustat_svc.agent.store import event_table
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.v1.events_pb2 import EVENT_KIND_XID, Event
from tests.clocks import GivenClock
from tests.double.machine import Error
from tests.harness import eventually, free_port, run
from tests.state.databases import query

DAY_NS = 86400 * 10**9
# These are errors of applications, so they cause no other event.
XIDS = (13, 31, 43)


class Follower:
    """Reads one watch, and keeps its last token and whether it has said that events are lost."""

    def __init__(self, client, **arguments):
        self._responses = client.watch_events(**arguments)
        self._codes, self.dropped = [], False
        self._read()

    def _read(self):
        response = next(self._responses)
        self._codes += [event.code for event in response.events]
        self.token, self.findings = response.resume_token, response.findings
        self.dropped |= response.dropped

    def until(self, code):
        """Return the codes of the new events, once one has this code."""
        while code not in self._codes:
            self._read()
        codes, self._codes = self._codes, []
        return codes


def raise_xid(machine, server, xid, index=0):
    """Raise an XID, and wait until the server has recorded it."""
    server.fresh()
    machine.raise_xid(machine.gpus[index], xid)
    eventually(lambda: f"XID_{xid}" in str(server.client.events(devices=[index])))


def store(machine, *codes, index=0, time_ns=None, message=""):
    """Add events as version 0.2.0 does, which knows nothing of their order."""
    with closing(sqlite3.connect(machine.state_dir / "state.db")) as connection, connection:
        for number, code in enumerate(codes):
            event = Event(code=code, uuid=machine.gpus[index].uuid, message=message)
            event.event_time.FromNanoseconds((time_ns or time.time_ns()) + number)
            row = event_table.row_of(event, writer=1)[:5]
            connection.execute("INSERT INTO events VALUES (?,?,?,?,?)", row)


def test_it_sends_new_events_of_the_server_and_of_commands_and_none_from_before(machine, serve):
    raise_xid(machine, server := serve(), 13)
    follower = Follower(server.client)
    machine.raise_xid(machine.gpus[1], 31)
    assert follower.until("XID_31") == ["XID_31"]
    assert run("cordon", "0", **machine.environment).returncode == 0
    assert (follower.until("UNHEALTHY"), follower.dropped) == (["CORDONED", "UNHEALTHY"], False)
    assert Follower(server.client, since=60, devices=[0]).until("CORDONED")[0] == "XID_13"


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_nothing_is_lost_or_repeated_through_restarts_of_either_side(machine, serve, how):
    address = f"127.0.0.1:{free_port()}"
    with Client(address) as client:
        server = serve("--listen", address)
        follower = Follower(client)
        raise_xid(machine, server, 13)
        assert follower.until("XID_13") == ["XID_13"]
        token = follower.token
        raise_xid(machine, server, 31)
        getattr(server.process, how)()
        server.process.wait()
        store(machine, "WHILE_AWAY")
        raise_xid(machine, serve("--listen", address), 43)
        for each in (follower, Follower(client, resume_token=token)):
            assert (each.until("XID_43"), each.dropped) == (
                ["XID_31", "WHILE_AWAY", "XID_43"],
                False,
            )


async def test_the_async_client_goes_on_where_it_was(machine, serve):
    server = serve("--listen", address := f"127.0.0.1:{free_port()}")
    async with AsyncClient(address) as client:
        responses, codes = client.watch_events(), []
        await anext(responses)
        for xid in XIDS[:2]:
            raise_xid(machine, server, xid)
            server.stop()
            server = serve("--listen", address)
        while len(codes) < 2:
            codes += [event.code for event in (await anext(responses)).events]
    assert codes == ["XID_13", "XID_31"]


def test_the_order_is_not_that_of_the_clock(machine, serve):
    follower = Follower(serve().client)
    for code, days in (("AHEAD", 40), ("BEHIND", -1), ("NOW", 0)):
        store(machine, code, time_ns=time.time_ns() + days * DAY_NS)
        assert follower.until(code) == [code]


def test_many_events_come_in_pages_and_in_order(machine, serve):
    token = Follower((server := serve()).client).token
    store(machine, *(codes := [f"E{number}" for number in range(1200)]), message="x" * 4000)
    assert Follower(server.client, resume_token=token).until(codes[-1]) == codes


@pytest.mark.parametrize(("index", "is_dropped"), [(0, True), (1, False)])
def test_it_says_if_events_of_a_visible_gpu_were_deleted(machine, serve, index, is_dropped):
    token = Follower((server := serve(CUDA_VISIBLE_DEVICES="0")).client).token
    store(machine, "DELETED", index=index)
    store(machine, "HIDDEN", index=1)
    store(machine, "KEPT")
    query(machine.state_dir, "DELETE FROM events WHERE code = 'DELETED'")
    follower = Follower(server.client, resume_token=token)
    assert (follower.until("KEPT"), follower.dropped) == (["KEPT"], is_dropped)
    assert not Follower(server.client, resume_token=follower.token).dropped


def test_it_says_so_if_it_must_skip_the_events_of_a_gpu_that_it_cannot_identify(machine, serve):
    token = Follower((server := serve(CUDA_VISIBLE_DEVICES="0,1")).client).token
    raise_xid(machine, server, 13, index=1)
    server.stop()
    with machine.broken(Error.GPU_IS_LOST, machine.gpus[1]):
        follower = Follower(serve(CUDA_VISIBLE_DEVICES="0,1").client, resume_token=token)
        assert (follower.until("UNHEALTHY"), follower.dropped) == (["UNHEALTHY"], True)


def test_it_says_so_if_the_database_is_another_by_now(machine, serve):
    raise_xid(machine, server := serve(), 13)
    token = Follower(server.client).token
    server.stop()
    (machine.state_dir / "state.db").unlink()
    raise_xid(machine, server := serve(), 31)
    follower = Follower(server.client, resume_token=token)
    assert (follower.until("XID_31"), follower.dropped) == (["XID_31"], True)


def test_without_state_it_resumes_until_the_server_restarts(machine, serve):
    raise_xid(machine, server := serve("--no-state"), 13)
    token = Follower(server.client).token
    raise_xid(machine, server, 31)
    follower = Follower(server.client, resume_token=token)
    assert (follower.until("XID_31"), follower.dropped) == (["XID_31"], False)
    server.stop()
    raise_xid(machine, server := serve("--no-state"), 43)
    follower = Follower(server.client, resume_token=follower.token)
    assert (follower.until("XID_43"), follower.dropped) == (["XID_43"], True)


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_events_come_from_memory_while_the_disk_fails_and_not_again_afterwards(
    machine, serve, lock
):
    raise_xid(machine, server := serve(), 45)
    followers = [Follower(server.client)]
    with closing(sqlite3.connect(machine.state_dir / "state.db")) as connection:
        connection.execute(f"BEGIN {lock}")
        machine.raise_xid(machine.gpus[0], 13)
        assert followers[0].until("XID_13") == ["XID_13"]
        assert [finding.code for finding in followers[0].findings] == ["STATE_UNAVAILABLE"]
        followers.append(Follower(server.client))
        machine.raise_xid(machine.gpus[0], 31)
        assert [each.until("XID_31") for each in followers] == [["XID_31"]] * 2
    eventually(lambda: query(machine.state_dir, "SELECT 1 FROM events WHERE code = 'XID_31'"))
    followers += [Follower(server.client, resume_token=each.token) for each in followers]
    store(machine, "LATER")
    assert [(each.until("LATER"), each.dropped) for each in followers] == [(["LATER"], False)] * 4


def test_bad_requests_are_refused_and_read_only_callers_get_half_of_the_streams(serve):
    read_only = f"127.0.0.1:{free_port()}"
    server = serve("--max-streams", 2, "--listen-read-only", read_only)
    server.fresh()
    for token in ("1735689600", "e1..9999999999999999999.0.0", "e1.é.1.0.0"):
        with pytest.raises(InvalidRequestError, match="resume_token is "):
            Follower(server.client, resume_token=token)
    with pytest.raises(InvalidRequestError, match="9"):
        Follower(server.client, devices=[9])
    with Client(read_only) as client:
        first = Follower(client)
        with pytest.raises(GpuStatsError) as refusal:
            Follower(client)
        assert (refusal.value.code, bool(first.token)) == ("TOO_MANY_STREAMS", True)


def test_a_jump_of_the_clock_expires_no_event_but_the_passing_of_time_does(tmp_path):
    seconds = 0
    clock = GivenClock(lambda: seconds)
    (event := Event(code="XID_79", kind=EVENT_KIND_XID)).event_time.FromNanoseconds(clock.time_ns())
    (running := StateDatabase(tmp_path, clock)).write([], [event_table.row_of(event, 1)])

    def count_after_a_write(by):
        by.write([])
        return query(tmp_path, "SELECT count(*) FROM events")[0][0]

    seconds, clock.offset = 2 * 86400, 40 * 86400
    assert count_after_a_write(running) == count_after_a_write(StateDatabase(tmp_path, clock)) == 1
    seconds, clock.offset = 31 * 86400, 0
    assert count_after_a_write(running) == 0
