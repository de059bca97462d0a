"""Tells since when each process has been on its GPU without computing."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpustat_svc.model.devices import has_failed
from gpustat_svc.v1.snapshot_pb2 import Gpu

# A process that nobody saw for longer than this, beyond the poll interval, may have computed since.
# Jobs are stored only once a minute, so a server that gets SIGKILL usually loses their idle times.
MAX_UNSEEN_SECONDS = 30.0
_VIDEO_FIELDS = ("utilization.encoder_percent", "utilization.decoder_percent")


class _Idle(NamedTuple):
    since: float
    last_seen: float


class IdlenessTracker:
    """Sets `Process.idle_since_time` from one reading after another."""

    def __init__(self, interval: float) -> None:
        self.max_gap = interval + MAX_UNSEEN_SECONDS
        self._idle: dict[tuple[str, int], _Idle] = {}  # By the GPU's UUID and the PID.
        self._has_seen_processes = False

    def resume(self, stored: Iterable[tuple[str, int, float, float]]) -> None:
        """Go on with an earlier server's idle times: each GPU and PID, since when, and until when.

        That is too late once a reading may have shown that a process computed.
        """
        if not self._has_seen_processes:
            self._idle = {(uuid, pid): _Idle(since, until) for uuid, pid, since, until in stored}

    def update(self, gpus: Sequence[Gpu], now: float) -> None:
        """Mark the idle processes of a reading that was taken at this Unix time."""
        known = {
            key: idle
            for key, idle in self._idle.items()
            if abs(now - idle.last_seen) <= self.max_gap
        }
        for gpu in gpus:
            # Video engines work without the SMs, and the reading does not say for which process.
            is_coding = gpu.utilization.encoder_percent or gpu.utilization.decoder_percent
            may_be_coding = any(has_failed(gpu, field) for field in _VIDEO_FIELDS)
            for process in gpu.processes:
                self._has_seen_processes = True
                key, started = (gpu.uuid, process.pid), process.start_time.seconds
                if process.sm_percent or is_coding:
                    known.pop(key, None)
                elif may_be_coding or process.HasField("idle_since_time"):
                    continue
                elif process.HasField("sm_percent"):
                    idle = known.get(key)
                    # A later start time means that another process has got the same PID.
                    since = idle.since if idle and started <= idle.since else now
                    known[key] = _Idle(since, now)
                    process.idle_since_time.seconds = int(since)
        self._idle = known
