"""The protocol between the server and its NVML worker, over a socket pair.

The server asks for a reading with a line of field paths, and closes the socket to make the worker
exit. The worker sends frames, each with a kind, a length and a payload.
"""

import functools
import struct
from collections.abc import Iterable, Iterator

READING = 1  # The payload is a Snapshot.
# The payload is a Gpu with only its UUID and one entry in health.recent_xids. Without that entry,
# the GPU has become unavailable.
EVENT = 2
HEARTBEAT = 3  # There is no payload. A read is slow, but the worker is alive.
CHANGE = 4  # There is no payload. A GPU's recovery action has changed.
# The payload is a marshalled list with the name and the totals of each sampler since the last one.
SAMPLER_TOTALS = 5
HEARTBEAT_INTERVAL_SECONDS = 1.0

_HEADER = struct.Struct("<BI")


def request(fields: Iterable[str]) -> bytes:
    return " ".join(fields).encode() + b"\n"


@functools.lru_cache(maxsize=64)
def requested_fields(line: bytes) -> frozenset[str]:
    return frozenset(line.decode().split())


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def take_frames(buffer: bytearray) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and payload of each complete frame, and remove it from the buffer."""
    while len(buffer) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(buffer)
        end = _HEADER.size + length
        if len(buffer) < end:
            return
        payload = bytes(buffer[_HEADER.size : end])
        del buffer[:end]
        yield kind, payload
