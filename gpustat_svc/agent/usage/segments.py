"""Stretches of time in which a device had the same holders. All times are in milliseconds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from gpustat_svc.agent.usage.shares import Device, Holder, Share, Shares

# Every time zone's offset is a multiple of a quarter of an hour, so every local day begins on one.
QUARTER_MS = 900_000
# A smaller change of the wall clock is taken for the time between two readings of the clocks.
MIN_JUMP_MS = 1000

Period = tuple[int, int]  # Its start, and the first moment after it.


class Segment(NamedTuple):
    """A device's holders from `start` to `end`. Adding `offset` to those gives the Unix time."""

    start: int
    end: int
    offset: int
    shares: Shares

    @property
    def period(self) -> Period:
        return self.start + self.offset, self.end + self.offset


class Unwritten(NamedTuple):
    """The segments that a server has in memory."""

    hostname: str
    boot_id: str  # That of the monotonic clock on which they are. If empty, they are in Unix time.
    segments: Mapping[Device, Sequence[Segment]]


def append(segments: list[Segment], new: Segment) -> None:
    """Add a segment, or lengthen the last one if nothing has changed."""
    if segments and segments[-1][1:] == (new.start, new.offset, new.shares):
        new = new._replace(start=segments.pop().start)
    segments.append(new)


def by_quarter(segment: Segment) -> Iterator[tuple[int, Segment]]:
    """Yield the number of each quarter of an hour that a segment touches, and its part in that."""
    start, end = segment.period
    for quarter in range(start // QUARTER_MS, (end - 1) // QUARTER_MS + 1):
        first, last = max(start, quarter * QUARTER_MS), min(end, (quarter + 1) * QUARTER_MS)
        yield quarter, segment._replace(start=first - segment.offset, end=last - segment.offset)


def averaged(segments: Iterable[Segment]) -> list[Segment]:
    """Return fewer segments with the same sums, by joining neighbours within each quarter hour."""
    keyed, gaps, end = [], 0, None
    for segment in segments:
        gaps, end = gaps + (segment.start != end), segment.end
        keyed += [((gaps, segment.offset, quarter), part) for quarter, part in by_quarter(segment)]
    result: list[Segment] = []
    for _key, group in groupby(keyed, key=lambda entry: entry[0]):
        parts = [part for _key, part in group]
        start, end = parts[0].start, parts[-1].end
        shares: dict[Holder, Share] = {}
        for part in parts:
            weight = (part.end - part.start) / (end - start)
            for holder, share in part.shares.items():
                shares[holder] = shares.get(holder, Share()).plus(share, weight)
        append(result, Segment(start, end, parts[0].offset, shares))
    return result


def outside(segments: Iterable[Segment], taken: Sequence[Period]) -> Iterator[Segment]:
    """Yield the parts of segments that are in none of some sorted periods on their own clock."""
    for segment in segments:
        start = segment.start
        for first, last in taken:
            if first < segment.end and last > start:
                if first > start:
                    yield segment._replace(start=start, end=first)
                start = last
        if start < segment.end:
            yield segment._replace(start=start)


def union(periods: Iterable[Period]) -> list[Period]:
    """Return sorted periods that cover the same time, and do not touch each other."""
    result: list[Period] = []
    for start, end in sorted(periods):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def time_within(periods: Iterable[Period], start: int, end: int) -> int:
    """Return how much of some periods, which must not overlap, lies between two times."""
    return sum(max(0, min(last, end) - max(first, start)) for first, last in periods)
