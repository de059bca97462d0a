"""Readings from NVML, through a worker process that is replaced whenever it fails.

NVML calls can hang for ever or crash, and an upgraded driver library loads only in a new
process, so the server itself never makes one.
"""

import asyncio
import logging
import os
import time
from pathlib import Path

import anyio

from gpustat_svc.common.backoff import Backoff
from gpustat_svc.model.devices import was_read
from gpustat_svc.sources import conditions, outages
from gpustat_svc.sources.source import Listener
from gpustat_svc.sources.worker_process import WorkerProcess
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Snapshot

FIRST_RETRY = 0.25
SLOWEST_RETRY = 5.0
# A worker that has lasted this long starts the back-off afresh.
STEADY = 30.0
# How long a hung worker goes on serving while new ones hang too. Its nvmlInit may only be slow:
# without persistence mode that takes seconds for each GPU.
HUNG_WORKER_TIMEOUT_SECONDS = 60.0
MAX_STUCK = 3
PAUSE_CHECK_INTERVAL = 0.25
SECOND_OPINION_INTERVAL = 30.0

_GPU_OUTAGES = (outages.UNRESPONSIVE, outages.NO_GPU_READABLE)
_OUT_OF_REACH = (conditions.GPU_LOST.code, conditions.UNRESPONSIVE.code)

log = logging.getLogger(__name__)


class NvmlSource:
    def __init__(self, host_root: Path, pause_file: Path | None = None) -> None:
        self._host_root = host_root
        self._pause_file = pause_file
        self._children: list[WorkerProcess] = []  # Each one not yet seen to have exited.
        self._serving: WorkerProcess | None = None
        # The last child that worked. It stays through an outage of the GPUs, to hear their XIDs.
        self._hearing: WorkerProcess | None = None
        self._failure = Snapshot()  # The latest failed reading: the answer while no child serves.
        self._failing = asyncio.Event()
        self._settled = asyncio.Event()  # Unset while there is neither a child nor a reason why.
        self._patient_until = 0.0
        self._logged_output = False
        self._most_gpus = self._answered_count = 0
        self._ailing = False  # Some GPUs answer, and others do not.

    async def read(self) -> Snapshot:
        while True:
            await self._settled.wait()
            child = self._serving
            if child is None:
                return Snapshot.FromString(self._failure.SerializeToString())
            reading = await child.read()
            if child is self._serving:  # Otherwise we stopped it ourselves, and that is no news.
                self._note(reading)
                return reading

    async def run(self, listener: Listener) -> None:
        while True:
            if not self._paused():
                await self._work_until_paused(listener)
            assert self._pause_file
            self._fail(outages.paused(self._pause_file, self._count_stuck()), listener)
            await self._until(paused=False)

    async def _work_until_paused(self, listener: Listener) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._supervise, listener)
                await self._until(paused=True)
                tasks.cancel_scope.cancel()
        finally:
            # PAUSED promises that the driver is free, so reads wait until it is.
            self._settled.clear()
            self._serving = self._hearing = None
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(child.stop() for child in self._children))

    async def _supervise(self, listener: Listener) -> None:
        self._failing.set()
        backoff = Backoff(FIRST_RETRY, SLOWEST_RETRY)
        while True:
            began = time.monotonic()
            if self._failing.is_set():
                await self._try_new_child(listener)
            await self._until_failing(listener)
            if self._serving and not _hung(self._failure):
                await self._replace(None)
            if self._failure.error.code not in _GPU_OUTAGES:
                await self._hear_through(None)  # An open handle keeps a driver from being reloaded.
            if time.monotonic() - began > STEADY:
                backoff.reset()
            await asyncio.sleep(max(FIRST_RETRY, began + backoff.next() - time.monotonic()))

    async def _until_failing(self, listener: Listener) -> None:
        while not self._failing.is_set():
            await self._hear_through(self._serving)
            with anyio.move_on_after(SECOND_OPINION_INTERVAL) as timer:
                await self._failing.wait()
            if timer.cancelled_caught and self._ailing and not self._count_stuck():
                await self._get_second_opinion(listener)

    async def _try_new_child(self, listener: Listener) -> None:
        if (stuck_count := self._count_stuck()) >= MAX_STUCK:
            if not self._serving:
                self._fail(outages.workers_stuck(stuck_count), listener)
            return
        if not (child := self._start_child(listener)):
            return
        reading = await child.read()
        recovered = not self._failing.is_set()
        patient = time.monotonic() < self._patient_until
        if self._serving and (recovered or (_hung(reading) and patient)):
            await child.stop()
        else:
            await self._adopt(child, reading, listener)

    async def _get_second_opinion(self, listener: Listener) -> None:
        """A GPU may be back for all but this worker, whose call is stuck or whose handle is old."""
        if child := self._start_child(listener):
            reading = await child.read()
            if self._ailing and sum(map(was_read, reading.gpus)) > self._answered_count:
                await self._adopt(child, reading, listener)
            else:
                await child.stop()

    def _start_child(self, listener: Listener) -> WorkerProcess | None:
        try:
            self._children.append(WorkerProcess(self._host_root, listener))
        except OSError as error:
            if not self._serving:
                self._fail(outages.worker_died(f"could not be started: {error.strerror}"), listener)
            return None
        return self._children[-1]

    async def _adopt(self, child: WorkerProcess, reading: Snapshot, listener: Listener) -> None:
        self._note(reading)
        if self._settled.is_set():  # Otherwise the first read is still waiting, and will do.
            listener.on_change()
        self._settled.set()
        await self._replace(child)

    async def _replace(self, child: WorkerProcess | None) -> None:
        old, self._serving = self._serving, child
        self._patient_until = time.monotonic() + HUNG_WORKER_TIMEOUT_SECONDS
        if old and old is self._hearing:
            if self._failing.is_set() and self._failure.error.code in _GPU_OUTAGES:
                return
            self._hearing = None
        if old:
            await old.stop()
            if self._failure.error.code == outages.WORKER_DIED and self._failing.is_set():
                self._log_output(old)

    async def _hear_through(self, child: WorkerProcess | None) -> None:
        old, self._hearing = self._hearing, child
        if old and old is not child:
            await old.stop()

    def _log_output(self, child: WorkerProcess) -> None:
        if child.output and not self._logged_output:
            self._logged_output = True
            log.warning("The NVML worker's last output: %s", child.output)

    def _note(self, reading: Snapshot) -> None:
        if reading.HasField("error"):
            self._failure.CopyFrom(reading)
            self._failing.set()
            return
        self._failing.clear()
        self._patient_until = time.monotonic() + HUNG_WORKER_TIMEOUT_SECONDS
        self._logged_output = False
        self._most_gpus = max(self._most_gpus, len(reading.gpus))
        self._answered_count = sum(map(was_read, reading.gpus))
        self._ailing = len(reading.gpus) < self._most_gpus or any(
            condition.code in _OUT_OF_REACH
            for gpu in reading.gpus
            for condition in gpu.health.conditions
        )

    def _fail(self, outage: Finding, listener: Listener) -> None:
        self._note(Snapshot(error=outage))
        self._settled.set()
        listener.on_change()

    def _count_stuck(self) -> int:
        """The children that were told to go, and have not."""
        self._children = [child for child in self._children if child.alive]
        return sum(child not in (self._serving, self._hearing) for child in self._children)

    def _paused(self) -> bool:
        return self._pause_file is not None and os.path.lexists(self._pause_file)

    async def _until(self, *, paused: bool) -> None:
        if self._pause_file is None:
            await anyio.sleep_forever()
        while self._paused() != paused:  # noqa: ASYNC110
            await asyncio.sleep(PAUSE_CHECK_INTERVAL)


def _hung(reading: Snapshot) -> bool:
    return reading.error.code == outages.UNRESPONSIVE
