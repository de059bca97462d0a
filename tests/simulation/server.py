"""A real server on the model. Only the driver, the log's file and threads are replaced."""

import asyncio
import errno
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import anyio

from gpustat_svc._base.threads import Job, JobThread
from gpustat_svc.agent.driver import wire
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.driver.supervisor import NvmlSource
from gpustat_svc.agent.health import kernel_log
from gpustat_svc.agent.health.kernel_messages import LineParser
from gpustat_svc.agent.hostfiles import watcher
from gpustat_svc.agent.service import Node
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.agent.tenants.replicas.monitor import ReplicaMonitor
from tests.simulation import checks, usage
from tests.simulation.model import NEVER
from tests.sources.virtual_node import Worker


class Server:
    """One run of `serve`, from its start until it is stopped or killed."""

    def __init__(self, model, number):
        self.model, self.number, self.is_killed = model, number, False
        interval, _hidden_slots = model.setups[number]
        self.visible = model.visible_to(number)
        self.hidden = [card for card in model.cards if card not in self.visible]
        visible = ",".join(card.uuid for card in self.visible)
        environment = {"NODE_NAME": "node"} | (
            {"CUDA_VISIBLE_DEVICES": visible} if self.hidden else {}
        )
        settings = NodeSettings(
            interval=interval,
            host_root=model.directory,
            state_dir=model.directory / "state",
            kernel_log=model.directory / "kmsg" if model.has_log else None,
        )
        self.sessions = []
        self.observing = {}  # The stretches of `model.observed` that have not ended, by UUID.
        self.stopped_at, self.stored_until = NEVER, model.now
        self.node = Node(settings, environment, model.clock, self._make_source)
        self.node.pipeline.state._database = Disk(self)
        self.node.pipeline.subscribe(lambda publication: checks.check_snapshot(self, publication))
        self.node.pipeline.subscribe(lambda publication: usage.note_observed(self, publication))
        self._task = model.spawn(self.node.pipeline.run())
        self.calls = set()  # The tasks that are waiting for an answer from this server.

    @property
    def has_worker(self):
        self.sessions = [session for session in self.sessions if session.worker.alive]
        return bool(self.sessions)

    async def call(self, coroutine):
        """Return the answer to a call, or None if the server ends first."""
        self.calls.add(task := asyncio.create_task(coroutine))
        try:
            await asyncio.wait([task])
        finally:
            self.calls.discard(task)
            task.cancel()
        return None if task.cancelled() else task.result()

    async def stop(self, *, kill):
        self.model.servers[self.number], self.is_killed = None, kill
        self.stopped_at = self.model.now
        if not (kill or self.model.disk_refuses):
            self.stored_until = self.model.now
        self.node.close()
        for task in (self._task, *self.calls):
            task.cancel()
        await asyncio.wait([self._task])
        self.model.unload_idle_cards()

    def _make_source(self, callbacks):
        def start_worker(_callbacks, _clock):
            self.model.unload_idle_cards()
            self.sessions.append(Session(self.model, callbacks))
            return self.sessions[-1].worker

        return NvmlSource(callbacks, self.model.clock, None, (), start_worker)


class Session:
    """The driver as one worker sees it."""

    def __init__(self, model, callbacks):
        self.model, self.clock, self.crashes = model, model.clock, model.crashes
        self.worker = Worker(self)
        self._callbacks = callbacks
        self._subscribed = set()

    def send_event(self, card, xid):
        """Deliver an XID, or None for the notice of unavailability. Returns whether that worked."""
        if is_heard := self.worker.alive and card in self._subscribed:
            times = self.clock.time_ns(), self.clock.monotonic()
            self._callbacks.on_event(DriverEvent(card.uuid, xid, *times))
        return is_heard

    def kill(self):
        self.worker.die()
        self._callbacks.on_change()

    async def sample(self, name, index):
        model, began, missing = self.model, self.clock.monotonic(), {}
        card = model.listed[index] if index >= 0 else None
        # The answer is that of the moment at which the call began, however late it comes.
        if name == "driver":
            values = {"versions": {"driver_version": "580"}, "gpu_count": len(model.listed)}
        elif name == "topology":
            values = {card.uuid: ({}, {}) for card in model.listed}
        elif card.has("GPU_LOST"):
            values, missing = {}, {"uuid" if name == "handle" else "memory": "LOST"}
        else:
            values = model.answer(name, card)
        while card and card.is_hung:  # noqa: ASYNC110
            await asyncio.sleep(0.251 - self.clock.monotonic() % 0.25)
        if name in model.seconds:
            await self._be_slow(name)
        if name == "events" and not missing:
            self._subscribed.add(card)
        return wire.Sample(name, index, began, self.clock.monotonic() - began, values, missing)

    async def _be_slow(self, name):
        """Take a slow sampler's time, but no longer than the driver stays slow for all GPUs."""
        model = self.model
        with anyio.move_on_after(model.slow_until[name] - model.now):
            async with model.lock if model.has_one_lock else nullcontext():
                await asyncio.sleep(model.seconds.get(name, 0))


class Disk(StateDatabase):
    """The real database, on a disk that can fail. A server that was killed writes no more."""

    def __init__(self, server):
        super().__init__(server.model.directory / "state", server.model.clock)
        self._server = server

    def _stamp(self):
        self._fail_if("read" in self._server.model.disk_refuses, "read")
        return super()._stamp()

    def write(self, *what):
        self._fail_if(self._server.model.disk_refuses or self._server.is_killed, "write")
        super().write(*what)
        self._server.stored_until = self._server.model.now

    def _fail_if(self, fails, action):
        if fails:
            with self._explained(action):
                raise OSError(errno.EIO, "Input/output error")


def without_threads(model):
    """Return a context in which all that the agent does on threads happens in virtual time."""

    def submit(_thread, work):
        job = Job()
        try:
            job.set_result(work())
        except Exception as error:
            job.set_exception(error)
        return job

    async def wait_for_change(self, period):
        for _ in range(round(watcher.MAX_WAIT_SECONDS / period)):
            await asyncio.sleep(period)
            if self._has_changed():
                return

    async def follow_log(self):
        parser, position, is_backlog = LineParser(model.clock), 0, True
        while True:
            lines, position = model.log[position:], len(model.log)
            parsed = (parser.parse(line, None, is_backlog=is_backlog) for line in lines)
            self._pass_on([event for events in parsed for event in events], True)
            is_backlog = False
            await model.log_grew.wait()
            await asyncio.sleep(model.rng.uniform(0, 0.2))

    async def find_no_replicas(self, _on_change):
        self.ready.set()

    stack = ExitStack()
    stack.enter_context(patch.object(JobThread, "submit", submit))
    stack.enter_context(patch.object(watcher.FileWatcher, "wait", wait_for_change))
    stack.enter_context(patch.object(kernel_log.KernelLog, "run", follow_log))
    stack.enter_context(patch.object(ReplicaMonitor, "run", find_no_replicas))
    return stack
