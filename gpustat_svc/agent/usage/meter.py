"""Notes who holds each device at every reading, and has that stored once a minute."""

import sqlite3
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio

from gpustat_svc.agent.leases.platform import detect_platform
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.store.database import StateError, Statements
from gpustat_svc.agent.store.store import CHECKPOINT_INTERVAL_SECONDS, StateStore
from gpustat_svc.agent.usage import segments, tables
from gpustat_svc.agent.usage.segments import MIN_JUMP_MS, Segment, Unwritten
from gpustat_svc.agent.usage.shares import Device, Shares, shares_of

if TYPE_CHECKING:
    from gpustat_svc.agent.usage.report import UsageQuery, UsageSums

# A reading counts until the next one, but for at most this long beyond the poll interval. The
# pipeline may leave routine polls unpublished for 20 s of that.
MAX_SILENCE_SECONDS = 30.0
# A device's segments are averaged when it has got this many more, as it does while the disk fails.
MAX_NEW_SEGMENTS = 256
MAX_ROWS_IN_MEMORY = 100_000  # This is about 2 MiB.
TRIM_INTERVAL_MS = 3_600_000


class UsageMeter:
    """A listener of the pipeline that measures time on the monotonic clock, in milliseconds."""

    def __init__(self, settings: NodeSettings, store: StateStore, boot_id: str) -> None:
        self._store, self._clock, self._boot_id = store, store.clock, boot_id
        self._platform = detect_platform(settings)
        self._max_silence_ms = round((settings.interval + MAX_SILENCE_SECONDS) * 1000)
        self._memory = None if settings.state_dir else sqlite3.connect(":memory:")
        self._hostname = ""
        self._shares: dict[Device, Shares] = {}  # Those of the latest reading.
        self._segments: dict[Device, list[Segment]] = {}
        self._averaged_counts: dict[Device, int] = {}
        self._now = self._valid_until = self._written_until = self._trim_due = self._offset = 0
        self._is_trimming = False
        # Several long reads at once would keep a fault from being written.
        self._reading = anyio.Lock()

    def record(self, publication: Publication) -> None:
        self._advance()
        self._hostname = publication.header.hostname
        gpus = () if publication.error_code else publication.gpus
        self._shares = dict(entry for gpu in gpus for entry in shares_of(gpu, self._platform))
        self._valid_until = self._now + self._max_silence_ms
        if not self._memory:
            self._store.write_later(self, is_urgent=any(self._shares.values()))
        elif self._now >= self._written_until + CHECKPOINT_INTERVAL_SECONDS * 1000:
            with self._memory:
                self.prepare_write()(self._memory)
            self.note_written()

    async def sums(self, query: "UsageQuery") -> "UsageSums":
        """Return the usage that is stored, as far as that can be read, and that in memory."""
        async with self._reading:
            add_up = partial(query.add_up, self._unwritten())
            if self._memory:
                return add_up(self._memory)
            with suppress(StateError):  # The store's findings tell of it.
                if sums := await self._store.read(add_up):
                    return sums
            return add_up(None)

    def prepare_write(self) -> Statements:
        unwritten, now_ms = self._unwritten(), self._now + self._offset
        self._written_until = self._now
        self._is_trimming = is_trimming = self._now >= self._trim_due
        max_rows = MAX_ROWS_IN_MEMORY if self._memory else tables.MAX_ROWS

        def write(connection: sqlite3.Connection) -> None:
            tables.add(connection, unwritten)
            if is_trimming:
                tables.trim(connection, now_ms, max_rows)

        return write

    def note_written(self) -> None:
        written = [(-1, self._written_until)]
        left = {d: list(segments.outside(own, written)) for d, own in self._segments.items()}
        self._segments = {device: own for device, own in left.items() if own}
        self._averaged_counts.clear()
        if self._is_trimming:
            self._trim_due = self._now + TRIM_INTERVAL_MS
        if not self._memory:
            has_use = any(part.shares for own in self._segments.values() for part in own)
            self._store.write_later(self, is_urgent=has_use or any(self._shares.values()))

    def _advance(self) -> None:
        """Count the time up to now for the holders of the latest reading."""
        start, self._now = self._now, round(self._clock.monotonic() * 1000)
        end = min(self._now, self._valid_until)
        for device, shares in self._shares.items() if start < end else ():
            own = self._segments.setdefault(device, [])
            segments.append(own, Segment(start, end, self._offset, shares))
            if len(own) > self._averaged_counts.get(device, 0) + MAX_NEW_SEGMENTS:
                own[:] = segments.averaged(own)
                self._averaged_counts[device] = len(own)
        if (
            abs((offset := self._clock.time_ns() // 10**6 - self._now) - self._offset)
            >= MIN_JUMP_MS
        ):
            self._offset = offset

    def _unwritten(self) -> Unwritten:
        self._advance()
        # Without a boot ID, another server's monotonic times cannot be compared with these.
        copies = {
            device: [
                part if self._boot_id else Segment(*part.period, 0, part.shares) for part in own
            ]
            for device, own in self._segments.items()
        }
        return Unwritten(self._hostname, self._boot_id, copies)
