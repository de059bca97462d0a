"""What the server and its NVML worker say to each other, over a socket of their own.

The server sends one byte to ask for a reading, and closes the socket to ask the worker to leave.
The worker sends frames: a kind, a length and a protobuf message.
"""

import struct
from collections.abc import Iterator

READ = b"r"

READING = 1  # A Snapshot.
XID = 2  # A Gpu, with only its uuid and one of health.recent_xids.
BUSY = 3  # Nothing: the read is slow, but the worker is alive.
BUSY_INTERVAL = 1.0

_HEADER = struct.Struct("<BI")


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def take_frames(buffer: bytearray) -> Iterator[tuple[int, bytes]]:
    """Remove and yield the whole frames at the start of `buffer`."""
    while len(buffer) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(buffer)
        end = _HEADER.size + length
        if len(buffer) < end:
            return
        payload = bytes(buffer[_HEADER.size : end])
        del buffer[:end]
        yield kind, payload
