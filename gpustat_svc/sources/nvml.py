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

from gpustat_svc.sources import outages
from gpustat_svc.sources.child import Child
from gpustat_svc.sources.source import Listener
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Snapshot

FIRST_RETRY = 0.25
SLOWEST_RETRY = 5.0
# A worker that has lasted this long starts the back-off afresh.
STEADY = 30.0
# How long a hung worker is kept while new ones hang too. It still hears XIDs, and its nvmlInit
# may only be slow: without persistence mode that takes seconds for each GPU.
HUNG_PATIENCE = 60.0
MAX_STUCK = 3
PAUSE_CHECK_INTERVAL = 0.25

log = logging.getLogger(__name__)


class NvmlSource:
    def __init__(self, host_root: Path, pause_file: Path | None = None) -> None:
        self._host_root = host_root
        self._pause_file = pause_file
        self._children: list[Child] = []  # Each one not yet seen to have exited.
        self._serving: Child | None = None
        self._failure = Snapshot()  # The latest failed reading: the answer while no child serves.
        self._failing = asyncio.Event()
        self._settled = asyncio.Event()  # Unset while there is neither a child nor a reason why.
        self._patient_until = 0.0
        self._logged_output = False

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
            self._fail(outages.paused(self._pause_file, self._count_children()), listener)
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
            self._serving = None
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(child.stop() for child in self._children))

    async def _supervise(self, listener: Listener) -> None:
        self._failing.set()
        delay = FIRST_RETRY
        while True:
            began = time.monotonic()
            if self._failing.is_set():
                await self._try_new_child(listener)
            await self._failing.wait()
            if self._serving and not _hung(self._failure):
                await self._replace(None)
            if time.monotonic() - began > STEADY:
                delay = FIRST_RETRY
            await asyncio.sleep(max(FIRST_RETRY, began + delay - time.monotonic()))
            delay = min(2 * delay, SLOWEST_RETRY)

    async def _try_new_child(self, listener: Listener) -> None:
        stuck_count = self._count_children() - bool(self._serving)
        if stuck_count >= MAX_STUCK:
            if not self._serving:
                self._fail(outages.workers_stuck(stuck_count), listener)
            return
        try:
            child = Child(self._host_root, listener)
        except OSError as error:
            if not self._serving:
                self._fail(outages.worker_died(f"could not be started: {error.strerror}"), listener)
            return
        self._children.append(child)
        reading = await child.read()
        recovered = not self._failing.is_set()
        patient = time.monotonic() < self._patient_until
        if self._serving and (recovered or (_hung(reading) and patient)):
            await child.stop()
            return
        self._note(reading)
        if self._settled.is_set():  # Otherwise the first read is still waiting, and will do.
            listener.on_change()
        self._settled.set()
        await self._replace(child)

    async def _replace(self, child: Child | None) -> None:
        old, self._serving = self._serving, child
        self._patient_until = time.monotonic() + HUNG_PATIENCE
        if old:
            await old.stop()
            if old.output and not self._logged_output:
                self._logged_output = True
                log.warning("The NVML worker's last output: %s", old.output)

    def _note(self, reading: Snapshot) -> None:
        if reading.HasField("error"):
            self._failure.CopyFrom(reading)
            self._failing.set()
        else:
            self._failing.clear()
            self._patient_until = time.monotonic() + HUNG_PATIENCE
            self._logged_output = False

    def _fail(self, outage: Finding, listener: Listener) -> None:
        self._note(Snapshot(error=outage))
        self._settled.set()
        listener.on_change()

    def _count_children(self) -> int:
        self._children = [child for child in self._children if child.alive]
        return len(self._children)

    def _paused(self) -> bool:
        return self._pause_file is not None and os.path.lexists(self._pause_file)

    async def _until(self, *, paused: bool) -> None:
        if self._pause_file is None:
            await anyio.sleep_forever()
        while self._paused() != paused:  # noqa: ASYNC110
            await asyncio.sleep(PAUSE_CHECK_INTERVAL)


def _hung(reading: Snapshot) -> bool:
    return reading.error.code == outages.UNRESPONSIVE
