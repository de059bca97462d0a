"""Polls the sharing files and the kubelet, and matches what they report to the visible GPUs."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field

import anyio

from gpustat_svc._base.errors import Code
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.hostfiles.watcher import FileWatcher
from gpustat_svc.agent.tenants.replicas import kubelet, report
from gpustat_svc.agent.tenants.replicas.config_files import (
    SharingFileReader,
    SharingFiles,
    SharingPaths,
)
from gpustat_svc.agent.tenants.replicas.device_ids import (
    Holdings,
    place_holders,
    uuids_by_device_id,
)
from gpustat_svc.agent.tenants.replicas.source_report import AdvertisedResource
from gpustat_svc.model.findings import FindingLogger, warning
from gpustat_svc.v1.config_pb2 import SHARING_STRATEGY_MPS, GpuFiltering, TimeSlicing
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

POLL_INTERVAL_SECONDS = 1.0
# Other clients can use up the kubelet's rate limit. Its last answer then stays valid this long.
THROTTLING_TIMEOUT_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass
class Placements:
    """How each visible device is advertised, and which pods hold its replicas, by device UUID.

    Replicas are only counted, so the size of this object does not depend on their number.
    """

    # From the most trusted source, or None if there is no source.
    advertised: Mapping[str, AdvertisedResource] | None = None
    holders: Mapping[str, Mapping[kubelet.PodName, int]] = field(default_factory=dict)
    # The devices that an ID which cannot be placed could mean. While the kubelet is unreachable,
    # also those that were held according to its last answer.
    maybe_held: frozenset[str] = frozenset()
    uses_mps: bool = False  # The replicas are MPS clients.


class ReplicaMonitor:
    """Keeps `placements` and the time-slicing report up to date."""

    def __init__(self, paths: SharingPaths, ignored_pods: Sequence[str], clock: Clock) -> None:
        self._clock = clock
        self._ignored_pods = ignored_pods
        self.placements = Placements()
        # The Unix time just before the kubelet call behind `placements`, or None without one.
        self.asked_at_ns: int | None = None
        self.ready = asyncio.Event()  # Set once every source has been tried.
        self._reader = SharingFileReader(paths)
        # Separate threads keep a hung file system and a hung kubelet from blocking each other.
        self._file_thread, self._kubelet_thread = JobThread("sharing"), JobThread("kubelet")
        self._files: SharingFiles | None = None
        self._pod_resources = kubelet.PodResources(None, {})
        self._kubelet_finding: Finding | None = None
        self._layout: object = None
        self._gpus: Sequence[Gpu] = ()
        self._all_gpus: Sequence[Gpu] = ()  # Hidden ones too, to recognise the IDs of those.
        self._filtering = GpuFiltering()
        self._report = TimeSlicing()
        self._log = FindingLogger(log, "The time-slicing sources have no more warnings or errors.")

    async def run(self, on_change: Callable[[], None]) -> None:
        """Poll until cancelled. `on_change` is called whenever a poll changes `placements`."""
        watcher = FileWatcher("sharing watcher", self._reader.has_changed)
        async with anyio.create_task_group() as tasks:
            polling_kubelet = False
            while True:
                files = await asyncio.wrap_future(self._file_thread.submit(self._read_files))
                if files is not self._files:
                    self._files = files
                    self._recompute(on_change)
                if files.socket and not polling_kubelet:
                    polling_kubelet = True
                    tasks.start_soon(self._poll_kubelet, files.socket, on_change)
                elif not polling_kubelet:
                    self.ready.set()
                await watcher.wait(POLL_INTERVAL_SECONDS)

    def set_gpus(
        self, gpus: Sequence[Gpu], all_gpus: Sequence[Gpu], filtering: GpuFiltering
    ) -> None:
        """Record a reading's visible GPUs, and recompute if the set of devices has changed."""
        ids = [
            (gpu.uuid, gpu.minor_number, [(d.uuid, d.profile) for d in gpu.mig_devices])
            for gpu in all_gpus
        ]
        if (layout := (ids, filtering.HasField("total_system_gpus"))) != self._layout:
            self._layout, self._filtering = layout, filtering
            self._gpus, self._all_gpus = gpus, all_gpus
            self._recompute(lambda: None)

    def report(self) -> TimeSlicing:
        """Return the time-slicing state, or only a warning until the files have been read."""
        if self._files:
            return self._report
        message = "Timed out reading the device plugin's config and the node's labels."
        fix = "Look for a file system that hangs."
        return TimeSlicing(findings=[warning(Code.NOT_CHECKED, "time-slicing", message, fix)])

    def _read_files(self) -> SharingFiles:
        try:
            return self._reader.read()
        except Exception:  # A bug in a parser must not stop the GPU readings.
            log.exception("Cannot read the device plugin's config and the node's labels.")
            return self._files or SharingFiles()

    async def _poll_kubelet(self, path: str, on_change: Callable[[], None]) -> None:
        client = kubelet.KubeletClient(path, self._ignored_pods)
        while True:
            previous = (self._pod_resources, self._kubelet_finding)
            # The extender trusts a placement only if this time is after the pod's start. A time
            # taken after the call would allow this race: the kubelet lists an old pod, a new pod of
            # the same name starts on another GPU, and the outdated list then gets a later time.
            asked_at_ns = self._clock.time_ns()
            try:
                job = self._kubelet_thread.submit(client.fetch)
                self._pod_resources = await asyncio.wrap_future(job)
                self.asked_at_ns, self._kubelet_finding = asked_at_ns, None
            except kubelet.KubeletError as error:
                age = (asked_at_ns - (self.asked_at_ns or 0)) / 1e9
                is_throttled = isinstance(error, kubelet.KubeletThrottledError)
                if not is_throttled or age > THROTTLING_TIMEOUT_SECONDS:
                    self.asked_at_ns, self._kubelet_finding = None, _unreachable(path, error)
            if (self._pod_resources, self._kubelet_finding) != previous:
                self._recompute(on_change)
            self.ready.set()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def _recompute(self, on_change: Callable[[], None]) -> None:
        """Rebuild the report and `placements`, and call `on_change` if the placements differ."""
        files, gpus = self._files or SharingFiles(), self._gpus
        uuids, all_visible = uuids_by_device_id(gpus), not self._filtering.filtering_active
        holders, unplaced = self._holdings(set(uuids.values()))
        allocatable = None if self._kubelet_finding else self._pod_resources.advertised
        listed = allocatable or {}
        advertised = {uuid: listed[id_] for id_, uuid in uuids.items() if id_ in listed}
        sources = report.source_reports(advertised, files, gpus)
        if self._filtering.HasField("total_system_gpus"):
            self._report = report.from_gpus(sources, files, gpus, all_visible=all_visible)
        else:
            self._report = report.from_files(sources, files, all_visible=all_visible)
        findings = self._report.findings
        if gpus and allocatable is not None and not advertised:
            findings.append(report.nothing_advertised(sources))
        elif not sources:
            findings.append(report.no_source(files))
        if unplaced and not self._kubelet_finding:
            findings.append(report.placement_unknown(sorted(unplaced)))
        findings.extend(filter(None, [*files.findings, self._kubelet_finding]))
        findings.sort(key=lambda finding: -finding.severity)
        if self._layout:
            self._log.record(findings)
        placements = Placements(sources[0].advertised if sources else None, holders)
        placements.maybe_held = frozenset().union(*unplaced.values())
        placements.uses_mps = self._report.strategy == SHARING_STRATEGY_MPS
        if self._kubelet_finding:
            placements.holders, placements.maybe_held = {}, placements.maybe_held.union(holders)
        if placements != self.placements:
            self.placements = placements
            on_change()

    def _holdings(self, visible: Set[str]) -> Holdings:
        """Return what the kubelet's last answer says about the devices with these UUIDs."""
        in_container = self._filtering.nvidia_visible_devices not in ("", "all")
        is_whole_node = not in_container and all(gpu.uuid for gpu in self._all_gpus)
        found = place_holders(self._pod_resources, self._all_gpus, is_whole_node=is_whole_node)
        return Holdings(
            {uuid: pods for uuid, pods in found.by_uuid.items() if uuid in visible},
            {id_: uuids for id_, uuids in found.unplaced.items() if uuids & visible},
        )


def _unreachable(path: str, error: kubelet.KubeletError) -> Finding:
    message = f"Cannot get pod resources from the kubelet at {path}: {error}."
    fix = (
        "Only root can use the socket. In a container, mount the socket's directory and not the "
        "socket itself, which the kubelet recreates at each start."
    )
    return warning(Code.KUBELET_UNREACHABLE, path, message, fix)
