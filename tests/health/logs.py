"""A kernel log for the double's GPUs."""

import itertools
import os
import time


class Log:
    """Writes lines about the double's GPUs, as /dev/kmsg or dmesg does, or without any prefix."""

    def __init__(self, path, form):
        self.path, self._form, self._sequences = path, form, itertools.count(1)
        if form == "fifo":
            os.mkfifo(path)
        self._open()

    def line(self, xid, index=0, words="Details"):
        address = f"0000:{0x18 + index:02x}:00"
        return self.record(f"NVRM: Xid (PCI:{address}): {xid}, pid=7, name=python3, {words}")

    def record(self, text, uptime=None):
        uptime = uptime or time.monotonic()
        prefix = f"4,{next(self._sequences)},{int(uptime * 1e6)},-;"
        if self._form == "dmesg":
            prefix = f"[{uptime:12.6f}] "
        return f"{text}\n" if self._form == "plain" else f"{prefix}{text}\n"

    def write(self, *lines):
        os.write(self._fd, "".join(lines).encode())

    def raise_xid(self, xid, index=0, words="Details"):
        self.write(self.line(xid, index, words))

    def rotate(self, suffix=".1"):
        """Rename the file and begin a new one, as logrotate does. Return the old one's path."""
        self.close()
        rotated = self.path.rename(f"{self.path}{suffix}")
        self._open()
        return rotated

    def close(self):
        os.close(self._fd)

    def _open(self):
        # Opening a FIFO for reading too keeps this from waiting for the server.
        self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
