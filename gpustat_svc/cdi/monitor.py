"""Keeps a state up to date, on a thread of its own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import anyio

from gpustat_svc.cdi.mapping import Inventory
from gpustat_svc.cdi.registry import DEFAULT_DIRS, SpecScanner
from gpustat_svc.cdi.state import CdiState
from gpustat_svc.errors import Code
from gpustat_svc.findings import FindingLogger, error
from gpustat_svc.hostfs.host import HostFiles
from gpustat_svc.text import valid_unicode
from gpustat_svc.threads import JobThread
from gpustat_svc.v1.config_pb2 import Cdi

POLL_INTERVAL_SECONDS = 1.0
# How long a call waits for a state that fits the GPUs of the moment.
REFRESH_TIMEOUT_SECONDS = 5.0

log = logging.getLogger(__name__)


class CdiMonitor:
    def __init__(self, host_root: Path | None, spec_dirs: Sequence[Path], contained: bool) -> None:
        """Without `spec_dirs`, the usual ones under `host_root`."""
        self._host_root = host_root
        self._own_dirs = list(dict.fromkeys(str(path.absolute()) for path in spec_dirs))
        self.directories = self._own_dirs or DEFAULT_DIRS
        self._contained = contained
        self._scanner = SpecScanner()
        self._looked_at: list[HostFiles] = []
        self._state: CdiState | None = None
        self._log = FindingLogger(log, "The CDI specs are in order again.")
        self._failed = False
        self._thread = JobThread("cdi")
        self._job: asyncio.Future[None] | None = None

    def new_host_files(self) -> HostFiles:
        return HostFiles(
            self._host_root or Path("/"), is_host=bool(self._host_root) or not self._contained, mounted_alone="cdi"
        )

    async def run(self, inventory: Callable[[], Awaitable[Inventory]]) -> None:
        while True:
            await self._refresh(await inventory())
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def current_state(self, inventory: Inventory) -> CdiState | None:
        """The latest. One made for other GPUs will not do: it could show what is now hidden."""
        with anyio.move_on_after(REFRESH_TIMEOUT_SECONDS):
            while not ((state := self._state) and state.inventory == inventory):
                if not await self._refresh(inventory):
                    return None
            return state
        return None

    def unavailable_report(self) -> Cdi:
        """For when there is no state."""
        message = "The CDI specs could not be examined in time."
        fix = "Look for a huge spec or a file system that hangs, and at the server's log."
        finding = error(Code.NOT_CHECKED, "CDI", message, fix)
        return Cdi(spec_dirs=map(valid_unicode, self.directories), findings=[finding])

    async def _refresh(self, inventory: Inventory) -> bool:
        """Wait for the job in hand, or a new one, and tell whether it went well."""
        if not self._job or self._job.done():
            self._job = asyncio.wrap_future(
                self._thread.submit(lambda: self._try_update(inventory))
            )
        await asyncio.shield(self._job)
        return self._state is not None

    def _try_update(self, inventory: Inventory) -> None:
        try:
            self._update(inventory)
            self._failed = False
        except Exception:  # A bug here must not stop the readings.
            if not self._failed:
                log.exception("The CDI specs could not be examined.")
            self._state, self._failed = None, True

    def _update(self, inventory: Inventory) -> None:
        unchanged = self._state and self._state.inventory == inventory
        if unchanged and not any(host.changed() for host in self._looked_at):
            return
        host, local = self.new_host_files(), HostFiles(Path("/"), mounted_alone="cdi")
        registry = self._scanner.scan(local if self._own_dirs else host, self.directories)
        own_container = local if self._contained and inventory.nvml_missing else None
        state = CdiState(self.directories, registry, inventory, host, own_container)
        self._log.record(state.default_report.findings)
        self._state, self._looked_at = state, [host, local]
