"""IDLE_TOO_LONG, and idle times and writes across restarts. Hours pass on a virtual clock."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from gpustat_svc._base.errors import Code, ServiceError
from gpustat_svc.agent.leases.lease_request import parse_lease_request
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.model.events import describe_event
from gpustat_svc.v1.events_pb2 import EVENT_KIND_IDLE, Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_WARNING
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest
from tests.harness import eventually, refused
from tests.simulation.server import without_threads
from tests.sources.virtual_node import GIB, VIRTUAL_TIME, Driver, running
from tests.state.databases import query

PID, LIMIT = 5_000_000, 600


class Node:
    """Two GPUs and a state directory, on which servers are run one after another."""

    def __init__(self, directory):
        self.driver, self.directory = Driver(gpu_count=2), directory

    def run(self, index, sm_percent, **details):
        self.driver.use(index, 9)
        gpu = self.driver.gpus[index]
        gpu["processes"]["processes"][0].update(pid=PID, **details)
        values = {} if sm_percent is None else {"processes.sm_percent": {PID: sm_percent}}
        gpu["process_utilization"] = values

    @asynccontextmanager
    async def server(self, idle_warning=LIMIT):
        settings = {"state_dir": self.directory, "interval": 5, "idle_warning": idle_warning}
        with ExitStack() as self._leases:
            async with running(self.driver, self.directory, **settings) as self.pipeline:
                await asyncio.sleep(1)
                yield
                self.pipeline.leases.close(ServiceError(Code.SHUTTING_DOWN, "It is stopping."))

    async def lease(self, **fields):
        demand = {"whole_device": True, "gpu_count": 2}
        request = parse_lease_request(HoldLeaseRequest(demand=demand, holder="ada", **fields))
        self._leases.enter_context(self.pipeline.leases.hold(request))
        await asyncio.sleep(1)
        assert request.uuids
        return request

    async def warnings_after(self, seconds):
        await asyncio.sleep(seconds)
        rows = query(self.directory, "SELECT event FROM events WHERE code = 'IDLE_TOO_LONG'")
        return [describe_event(Event.FromString(event)) for (event,) in rows]


@pytest.fixture
async def node(tmp_path):
    with without_threads(SimpleNamespace()):
        yield Node(tmp_path)


@VIRTUAL_TIME
async def test_a_process_is_reported_once_when_it_is_idle_on_all_its_gpus(node):
    node.run(0, 0)
    node.run(1, 50)
    async with node.server():
        assert await node.warnings_after(2 * LIMIT) == []
        node.run(1, 0)
        assert await node.warnings_after(LIMIT - 10) == []
        assert await node.warnings_after(50) == [
            f"Process {PID} has been idle on 2 devices for at least 0:10:00. "
            f"Idle: A process (PID {PID}, peak 9,216 MiB)."
        ]
        node.run(1, 50)
        await asyncio.sleep(60)
        node.run(1, 0)
        assert len(await node.warnings_after(2 * LIMIT)) == 1
    async with node.server():
        assert len(await node.warnings_after(2 * LIMIT)) == 1


@VIRTUAL_TIME
@pytest.mark.parametrize(("sm_percent", "limit"), [(None, LIMIT), (0, 0)], ids=["unknown", "off"])
async def test_nothing_is_reported(node, sm_percent, limit):
    node.run(0, sm_percent)
    async with node.server(limit):
        assert await node.warnings_after(2 * LIMIT) == []


@VIRTUAL_TIME
@pytest.mark.parametrize("holder", ["process", "lease"])
@pytest.mark.parametrize(("away", "count"), [(20, 1), (60, 0)])
async def test_an_idle_time_outlasts_only_a_short_restart(node, holder, away, count):
    async with node.server():
        lease = await node.lease() if holder == "lease" else node.run(0, 0)
        assert await node.warnings_after(LIMIT - 100) == []
    await asyncio.sleep(away)
    async with node.server():
        if lease:
            await node.lease(reclaim={"id": lease.id, "uuids": lease.uuids})
        assert len(await node.warnings_after(150)) == count
        assert len(await node.warnings_after(LIMIT)) == 1


@VIRTUAL_TIME
async def test_a_leases_warning_stands_for_its_processes_and_is_not_repeated(node):
    async with node.server():
        lease = await node.lease()
        node.run(0, 0)
        (warning,) = await node.warnings_after(2 * LIMIT)
        assert warning.startswith("A lease of ada for the whole device has been idle on 2 devices")
        assert f"PID {PID}" in warning
    async with node.server():
        node.driver.use(0, 0)
        await asyncio.sleep(30)
        await node.lease(reclaim={"id": lease.id, "uuids": lease.uuids})
        assert await node.warnings_after(2 * LIMIT) == [warning]


@VIRTUAL_TIME
async def test_a_jump_of_the_clock_makes_no_lease_idle(node, monkeypatch):
    async with node.server():
        await node.lease()
        time_ns = node.driver.clock.time_ns
        monkeypatch.setattr(node.driver.clock, "time_ns", lambda: time_ns() + 7200 * 10**9)
        assert await node.warnings_after(LIMIT - 60) == []


@VIRTUAL_TIME
async def test_a_job_is_written_once_a_minute_and_a_desktop_never(node, monkeypatch):
    writes, write = [], StateDatabase.write
    monkeypatch.setattr(StateDatabase, "write", lambda *what: writes.append(write(*what)))
    node.run(0, 0, graphics_only=True, used_bytes=4 << 20)
    node.driver.gpus[0]["memory"]["memory"]["used_bytes"] = 4 << 20
    async with node.server():
        await asyncio.sleep(120)
        writes.clear()
        assert await node.warnings_after(2 * LIMIT) == []
        assert not writes
        node.run(0, 50)
        await asyncio.sleep(600)
        assert 5 <= len(writes) <= 10


def test_a_real_server_reports_a_notebook_and_no_display_server(machine, serve):
    gpu = machine.gpus[0]
    machine.add_process(gpu, "Xorg", used=3 * GIB, sm_percent=0, lists=("Compute", "Graphics"))
    pid = machine.add_process(gpu, "notebook", used=9 * GIB, sm_percent=0)
    machine.add_process(gpu, "train", sm_percent=90)
    server = serve("--idle-warning", "2s", "--interval", "0.2")
    (event,) = eventually(lambda: server.fresh() and server.client.events().events)
    assert (event.kind, event.severity) == (EVENT_KIND_IDLE, SEVERITY_WARNING)
    assert f"Idle: notebook (PID {pid}, user 1000" in describe_event(event)
    assert "end it" in event.remedy
    assert "not a duration" in refused("serve", "--idle-warning", "soon")
