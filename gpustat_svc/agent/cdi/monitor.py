"""Keeps the node's `CdiState` up to date, on a thread of its own in case a file system hangs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import anyio

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import valid_unicode
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.cdi.checks import own_container
from gpustat_svc.agent.cdi.mapping import Inventory
from gpustat_svc.agent.cdi.registry import DEFAULT_DIRS, SpecScanner
from gpustat_svc.agent.cdi.state import CdiState
from gpustat_svc.agent.hostfiles.host import HostFiles
from gpustat_svc.agent.hostfiles.watcher import FileWatcher
from gpustat_svc.model.findings import FindingLogger, error
from gpustat_svc.v1.config_pb2 import Cdi
from gpustat_svc.v1.finding_pb2 import Finding

POLL_INTERVAL_SECONDS = 1.0
# A call waits this long for a state that was made for the current GPUs.
REFRESH_TIMEOUT_SECONDS = 5.0
# Containers often mount /etc/cdi and /run/cdi without the rest of /etc and /run.
_SPEC_DIR_NAME = "cdi"

log = logging.getLogger(__name__)


class CdiMonitor:
    """Makes a new `CdiState` whenever the GPUs, the specs or the files that they name change.

    `spec_dirs` are paths of this process. Without any, the defaults under `host_root` are used.
    """

    def __init__(self, host_root: Path | None, spec_dirs: Sequence[Path], in_container: bool):
        self._host_root = host_root
        self._given_dirs = list(dict.fromkeys(str(path.absolute()) for path in spec_dirs))
        self._directories = self._given_dirs or DEFAULT_DIRS
        self._in_container = in_container
        self._scanner = SpecScanner()
        self._state: CdiState | None = None
        self._state_sources: list[HostFiles] = []
        self._log = FindingLogger(log, "The CDI specs have no problems any more.")
        self._failed = False
        self._thread = JobThread("cdi")
        self._job: asyncio.Future[None] | None = None

    @property
    def latest_findings(self) -> Sequence[Finding]:
        """The findings of the last update, for a caller that cannot wait for a file system."""
        if state := self._state:
            return state.default_report.findings
        return self.unavailable_report().findings if self._failed else ()

    def new_host_files(self) -> HostFiles:
        """Return a view of the host's files with nothing cached."""
        root = self._host_root or Path("/")
        is_host = bool(self._host_root) or not self._in_container
        return HostFiles(root, is_host=is_host, mounted_alone=_SPEC_DIR_NAME)

    async def run(self, inventory: Callable[[], Awaitable[Inventory]]) -> None:
        watcher = FileWatcher("cdi watcher", self._have_files_changed)
        while True:
            await self._refresh(await inventory())
            await watcher.wait(POLL_INTERVAL_SECONDS)

    async def current_state(self, inventory: Inventory) -> CdiState | None:
        """Return the latest state for this inventory, or None if none can be made in time.

        A state for another inventory is never returned, as it could show a GPU that is now hidden.
        """
        with anyio.move_on_after(REFRESH_TIMEOUT_SECONDS):
            while not ((state := self._state) and state.inventory == inventory):
                if not await self._refresh(inventory):
                    return None
            return state
        return None

    def unavailable_report(self) -> Cdi:
        """Return what GetConfig reports when `current_state` returns None."""
        message = "The CDI specs could not be examined in time."
        fix = "Look for a huge spec or a file system that hangs, and check the server's log."
        finding = error(Code.NOT_CHECKED, "CDI", message, fix)
        return Cdi(spec_dirs=map(valid_unicode, self._directories), findings=[finding])

    async def _refresh(self, inventory: Inventory) -> bool:
        """Wait for the running update, or else for a new one, and return whether it succeeded."""
        if not self._job or self._job.done():
            job = self._thread.submit(lambda: self._try_update(inventory))
            self._job = asyncio.wrap_future(job)
        await asyncio.shield(self._job)
        return self._state is not None

    def _have_files_changed(self) -> bool:
        return any(files.changed() for files in self._state_sources)

    def _try_update(self, inventory: Inventory) -> None:
        try:
            self._update(inventory)
            self._failed = False
        except Exception:  # A bug in the CDI checks must not stop the server's readings.
            if not self._failed:
                log.exception("The CDI specs could not be examined.")
            self._state, self._failed = None, True

    def _update(self, inventory: Inventory) -> None:
        same_gpus = self._state and self._state.inventory == inventory
        if same_gpus and not self._have_files_changed():
            return
        host, local = self.new_host_files(), HostFiles(Path("/"), mounted_alone=_SPEC_DIR_NAME)
        registry = self._scanner.scan(local if self._given_dirs else host, self._directories)
        libraries = own_container.find_libraries(local) if inventory.nvml_missing else None
        # A bare runtime leaves no mark of a container, but a misnamed library is a fault anywhere.
        state = CdiState(
            registry, inventory, host, libraries if libraries or self._in_container else None
        )
        self._log.record(state.default_report.findings)
        self._state, self._state_sources = state, [host, local]
