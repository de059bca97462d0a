"""Applies --user and --idle-for to a snapshot."""

import copy
from typing import NamedTuple

from gpustat_svc.model.usage import idle_seconds, with_gpus
from gpustat_svc.v1.snapshot_pb2 import Process, Snapshot


class UsageFilter(NamedTuple):
    """The values of --user and --idle-for."""

    user: str | None = None
    idle_seconds: float | None = None

    @property
    def is_active(self) -> bool:
        return self.user is not None or self.idle_seconds is not None

    def matches(self, process: Process, snapshot: Snapshot) -> bool:
        if self.user is not None and process.user != self.user:
            return False
        idle = idle_seconds(process, snapshot)
        return self.idle_seconds is None or (idle is not None and idle >= self.idle_seconds)

    def apply(self, snapshot: Snapshot) -> Snapshot:
        """Return a snapshot with only the matching processes, and only the GPUs that have any."""
        if not self.is_active:
            return snapshot
        gpus = []
        for gpu in snapshot.gpus:
            if matching := [p for p in gpu.processes if self.matches(p, snapshot)]:
                gpus.append(part := copy.copy(gpu))
                del part.processes[:]
                part.processes.extend(matching)
        return with_gpus(snapshot, gpus)
