"""Keeps the sources up to date, and joins them with the GPUs of the moment."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import anyio

from gpustat_svc.errors import Code
from gpustat_svc.findings import FindingLogger, warning
from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.model.selectors import gke_names
from gpustat_svc.sharing.replicas import report
from gpustat_svc.sharing.replicas.config_files import SharingFileReader, SharingFiles, SharingPaths
from gpustat_svc.sharing.replicas.kubelet import (
    DRA_DRIVER,
    KubeletClient,
    KubeletError,
    PodName,
    PodResources,
)
from gpustat_svc.sharing.replicas.source_report import AdvertisedResource
from gpustat_svc.threads import JobThread
from gpustat_svc.v1.config_pb2 import TimeSlicing
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

POLL_INTERVAL_SECONDS = 1.0
# All of a kubelet's callers share one rate limit. For this long, a refusal is not a failure.
THROTTLING_TIMEOUT_SECONDS = 5.0

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class Placements:
    """By the UUID of each visible device. No part of it grows with the number of replicas."""

    adverts: Mapping[str, AdvertisedResource] | None = None  # None if no source says.
    holders: Mapping[str, Mapping[PodName, int]] = field(default_factory=dict)
    # Those that were held when the kubelet last answered, if it no longer does.
    maybe_held: frozenset[str] = frozenset()


class ReplicaMonitor:
    def __init__(self, paths: SharingPaths) -> None:
        self.placements = Placements()
        self.asked_at_ns: int | None = None  # When the kubelet was asked for them.
        self.ready = asyncio.Event()  # Each source has been tried once.
        self._reader = SharingFileReader(paths)
        # One each, so that neither holds up the other.
        self._file_thread, self._kubelet_thread = JobThread("sharing"), JobThread("kubelet")
        self._files: SharingFiles | None = None
        self._pod_resources = PodResources(None, {})
        self._kubelet_finding: Finding | None = None
        self._layout: object = None
        self._gpus: Sequence[Gpu] = ()
        self._all_shown = self._seen_driver = False
        self._report = TimeSlicing()
        self._log = FindingLogger(log, "The sources of the time-slicing state are in order again.")

    async def run(self, on_change: Callable[[], None]) -> None:
        """`on_change` is told when `placements` changes by itself."""
        async with anyio.create_task_group() as tasks:
            following = False
            while True:
                files = await asyncio.wrap_future(self._file_thread.submit(self._read_files))
                if files is not self._files:
                    self._files = files
                    self._rejoin(on_change)
                if files.socket and not following:
                    following = True
                    tasks.start_soon(self._follow_kubelet, files.socket, on_change)
                elif not following:
                    self.ready.set()
                await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def look_at(self, gpus: Sequence[Gpu], *, all_shown: bool, seen_driver: bool) -> None:
        """Take note of a reading's visible GPUs."""
        layout = [
            (g.uuid, g.minor_number, [(d.uuid, d.profile) for d in g.mig_devices]) for g in gpus
        ]
        if (layout, seen_driver) != self._layout:
            self._layout, self._gpus = (layout, seen_driver), gpus
            self._all_shown, self._seen_driver = all_shown, seen_driver
            self._rejoin(lambda: None)

    def report(self) -> TimeSlicing:
        if self._files:
            return self._report
        message = "The files that say how GPUs are shared could not be read in time."
        fix = "Look for a file system that hangs."
        return TimeSlicing(findings=[warning(Code.NOT_CHECKED, "time-slicing", message, fix)])

    def _read_files(self) -> SharingFiles:
        try:
            return self._reader.read()
        except Exception:  # A bug here must not stop the readings.
            log.exception("The files that say how GPUs are shared could not be read.")
            return self._files or SharingFiles()

    async def _follow_kubelet(self, path: str, on_change: Callable[[], None]) -> None:
        kubelet = KubeletClient(path)
        while True:
            before = (self._pod_resources, self._kubelet_finding)
            asked_at_ns = time.time_ns()
            try:
                self._pod_resources = await asyncio.wrap_future(
                    self._kubelet_thread.submit(kubelet.ask)
                )
                self.asked_at_ns, self._kubelet_finding = asked_at_ns, None
            except KubeletError as error:
                age = (asked_at_ns - (self.asked_at_ns or 0)) / 1e9
                if not error.throttled or age > THROTTLING_TIMEOUT_SECONDS:
                    self.asked_at_ns, self._kubelet_finding = None, _unreachable(path, error)
            if (self._pod_resources, self._kubelet_finding) != before:
                self._rejoin(on_change)
            self.ready.set()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def _rejoin(self, on_change: Callable[[], None]) -> None:
        files, gpus, pod_resources = self._files or SharingFiles(), self._gpus, self._pod_resources
        uuids = _uuids_by_name(gpus)
        holders = _by_uuid(pod_resources.holders, uuids)
        told = None if self._kubelet_finding else pod_resources.adverts
        adverts = _by_uuid(told or {}, uuids)
        sources = report.source_reports(adverts, files, gpus)
        if self._seen_driver:
            self._report = report.report(sources, files, gpus, all_shown=self._all_shown)
        else:
            self._report = report.report_without_gpus(sources, files, all_shown=self._all_shown)
        if gpus and told is not None and not adverts:
            self._report.findings.append(report.nothing_advertised(sources))
        elif not sources:
            self._report.findings.append(report.no_source(files))
        self._report.findings.extend([*files.findings, *filter(None, [self._kubelet_finding])])
        self._report.findings.sort(key=lambda finding: -finding.severity)
        if self._layout:
            self._log.record(self._report.findings)
        placements = Placements(sources[0].adverts if sources else None, holders)
        if self._kubelet_finding:
            placements.holders, placements.maybe_held = {}, frozenset(holders)
        if placements != self.placements:
            self.placements = placements
            on_change()


def _uuids_by_name(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Every name that a device plugin or DRA driver may have for each device."""
    uuids = {}
    for gpu in gpus:
        uuids[gpu.uuid] = gpu.uuid
        if gpu.HasField("minor_number"):
            uuids[f"{DRA_DRIVER}/gpu-{gpu.minor_number}"] = gpu.uuid
        for device in gpu.mig_devices:
            path = "MIG-{}/{}/{}".format(gpu.uuid, *mig_instance_ids(device))
            uuids[device.uuid] = uuids[path] = device.uuid
        uuids |= {name: device.mig_uuid or gpu.uuid for name, device in gke_names([gpu])}
    return uuids


def _by_uuid(by_name: Mapping[str, T], uuids: Mapping[str, str]) -> dict[str, T]:
    return {uuid: by_name[name] for name, uuid in uuids.items() if uuid and name in by_name}


def _unreachable(path: str, error: KubeletError) -> Finding:
    return warning(
        Code.KUBELET_UNREACHABLE,
        path,
        f"Cannot ask the kubelet at {path} who holds the GPUs: {error}.",
        "Its socket is for root only. In a container, mount the socket's directory, not the "
        "socket, which each start of the kubelet makes anew.",
    )
