"""The events that `web` keeps, from real servers."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from gpustat_client import AsyncClient
from gpustat_svc.v1.events_pb2 import EVENT_KIND_IDLE, Event
from gpustat_svc.web import page_data, recent_events
from tests.harness import eventually, free_port
from tests.state.test_watch_events import DAY_NS, store


@asynccontextmanager
async def following(address):
    """Yield a function that waits for a code, and returns the page's codes, newest first."""
    recent = recent_events.RecentEvents(AsyncClient(address))

    def listed():
        return [event.code for _address, event in recent_events.newest({address: recent})]

    async def wait_for(code):
        deadline = time.monotonic() + 30
        while code not in listed():
            assert time.monotonic() < deadline, listed()
            await asyncio.sleep(0.02)
        return listed()

    task = asyncio.create_task(recent.run())
    try:
        yield wait_for
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture(autouse=True)
def poll_quickly(monkeypatch):
    monkeypatch.setattr(recent_events, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(recent_events, "RETRY_SECONDS", 0.05)


def started(server):
    """Return a server once it has made its database."""
    server.fresh()
    with server.client.lease("1GiB"):
        eventually(lambda: server.client.events().events)
    return server


@pytest.mark.parametrize("version", ["today", "0.2.0"])
@pytest.mark.parametrize("days", [1 / 12, 40])
async def test_no_event_is_missed_when_a_clock_jumps(machine, serve, release, version, days):
    server = started(serve(**release if version == "0.2.0" else {}))
    async with following(server.address) as wait_for:
        ahead = [f"AHEAD_{number}" for number in range(recent_events.MAX_PER_NODE)]
        store(machine, *ahead, time_ns=time.time_ns() + int(days * DAY_NS))
        await wait_for(ahead[-1])
        store(machine, "BACK")
        codes = [code for code in await wait_for("BACK") if not code.startswith("LEASE_")]
    assert codes == ["BACK", *ahead[:0:-1]]


@pytest.mark.parametrize("poll_count", [1, 10_000], ids=["changing calls", "still polling"])
async def test_an_upgrade_and_a_rollback_repeat_no_event(
    machine, serve, release, monkeypatch, poll_count
):
    monkeypatch.setattr(recent_events, "POLL_COUNT", poll_count)
    listen = ("--listen", address := f"127.0.0.1:{free_port()}")
    server = started(serve(*listen, **release))
    async with following(address) as wait_for:
        for code, version in (("OLD", {}), ("NEW", release), ("OLD_AGAIN", None)):
            store(machine, code)
            codes = await wait_for(code)
            if version is not None:
                server.stop()
                (server := serve(*listen, **version)).fresh()
    assert [code for code in codes if not code.startswith("LEASE_")] == ["OLD_AGAIN", "NEW", "OLD"]


def test_an_idle_holder_is_a_warning_that_the_page_does_not_hide():
    shown = page_data.event(Event(kind=EVENT_KIND_IDLE, code="IDLE_TOO_LONG"), "a:1")
    assert (shown["severity"], shown["routine"]) == ("warning", False)


async def test_a_storm_of_errors_does_not_push_out_the_only_error_of_a_kind_or_a_gpu(
    machine, serve
):
    server, many = started(serve()), recent_events.MAX_PER_NODE + 2
    store(machine, "FIRST", index=0)
    store(machine, "CAUSE", *["STORM"] * many, index=1)
    async with following(server.address) as wait_for:
        store(machine, "LATER", index=1)
        assert {"FIRST", "CAUSE"} <= set(await wait_for("LATER"))
        store(machine, *(f"OTHER_{number}" for number in range(many)), "LAST", index=1)
        assert "FIRST" in await wait_for("LAST")
