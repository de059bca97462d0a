"""Turns readings and XIDs into publications, in which only visible GPUs appear."""

import copy
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from gpustat_svc.telemetry.device_index import DeviceIndex
from gpustat_svc.telemetry.health import GpuHealth
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.telemetry.visibility import Visibility
from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot, Xid


class Annotator:
    """Adds what the driver does not know. This one adds nothing."""

    async def prepare(self, reading: Snapshot) -> None:
        """Look up whatever `annotate` will need for this reading."""

    def annotate(self, header: Snapshot, gpus: Sequence[Gpu], began: float) -> None:
        """Write into what is about to be published. After an XID, it may have done so before."""


class Publisher:
    def __init__(
        self, visibility: Visibility, fatal_xids: Collection[int] = (), hostname: str | None = None
    ) -> None:
        self.latest: Publication | None = None
        self.visibility = visibility
        self._roster = DeviceIndex()
        # By UUID, or by index for a GPU that has never told it.
        self._health: defaultdict[str | int, GpuHealth] = defaultdict(lambda: GpuHealth(fatal_xids))
        self._constants = Snapshot(
            hostname=valid_unicode(hostname or socket.gethostname()),
            filtering_active=visibility.state.filtering_active,
        )
        self._constants.server_start_time.FromNanoseconds(time.time_ns())

    def publish_reading(
        self, reading: Snapshot, began: float, sample_time_ns: int, annotator: Annotator
    ) -> Publication:
        roster = self._roster.settle(reading)
        gpus = self.visibility.apply(roster, reading.driver_version, self._roster.synthetic_indices)
        for gpu in gpus:
            health = self._health[gpu.uuid or gpu.index]
            health.observe(gpu, sample_time_ns)
            health.describe(gpu)
        header = Snapshot(
            driver_version=reading.driver_version,
            cuda_version=reading.cuda_version,
            simulated=reading.simulated,
            error=reading.error if reading.HasField("error") else None,
        )
        header.MergeFrom(self._constants)
        header.sample_time.FromNanoseconds(sample_time_ns)
        annotator.annotate(header, gpus, began)
        return self._publish(header, gpus, began)

    def publish_xid(self, uuid: str, xid: Xid, annotator: Annotator) -> Publication | None:
        """The latest reading with this XID in it, unless that would tell callers nothing."""
        latest = self.latest
        # A hidden GPU's XID must not even move the sequence number.
        if not self._health[uuid].hear(xid) or not latest:
            return None
        if all(gpu.uuid != uuid for gpu in latest.gpus):
            return None
        header, gpus = copy.deepcopy(latest.header), copy.deepcopy(latest.gpus)
        self._health[uuid].describe(next(gpu for gpu in gpus if gpu.uuid == uuid))
        annotator.annotate(header, gpus, latest.began)
        return self._publish(header, gpus, latest.began)

    def _publish(self, header: Snapshot, gpus: Sequence[Gpu], began: float) -> Publication:
        header.sequence = self.latest.header.sequence + 1 if self.latest else 1
        self.latest = Publication(header, gpus, began, self.latest)
        return self.latest
