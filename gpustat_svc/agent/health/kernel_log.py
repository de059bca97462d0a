"""Reads XIDs from the kernel log: /dev/kmsg itself, or a file or FIFO that gets a copy of it.

The device's format is in https://www.kernel.org/doc/Documentation/ABI/testing/dev-kmsg
"""

import asyncio
import logging
import os
import re
import select
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpustat_svc._base.errors import Code
from gpustat_svc._base.files import decode
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, LogLine
from gpustat_svc.model.findings import FindingLogger, warning
from gpustat_svc.v1.finding_pb2 import Finding

READ_BYTES = 1 << 16
MAX_LINE_BYTES = 8192
# A file or a FIFO without a writer cannot be waited on, so it is read again this often.
POLL_INTERVAL_SECONDS = 0.2
RETRY_INTERVAL_SECONDS = 1.0
FELL_OFF_THE_BUS = 79
# This is the `device` of the event for the first line of a boot, in a file that outlasts reboots.
BOOT = "boot"

_KMSG_PREFIX = r"(?P<priority>\d{1,4}),(?P<sequence>\d{1,18}),(?P<micros>\d{1,18}),[^;]*;"
_SYSLOG_PREFIX = r"(?:\w{3} +\d+ |[\d-]{10}T)\S+ \S+ kernel: "
_DMESG_PREFIX = rf"(?:<(?P<raw_priority>\d{{1,4}})>)?(?:{_SYSLOG_PREFIX})?(?:\[[^]]*] ?)*"
_ADDRESS = "[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}"
_XID = rf"Xid \((?:PCI:)?(?P<address>{_ADDRESS})[^)]*\): (?P<xid>\d{{1,4}})\b"
_LOST = rf"(?:The NVIDIA )?GPU (?:at )?(?P<lost>{_ADDRESS}).*fallen off the bus"
# The driver's words must come first, because other kernel messages quote text that users choose.
_LINE = re.compile(
    rf"(?:{_KMSG_PREFIX}|{_DMESG_PREFIX})(?:NVRM: (?:{_XID}|{_LOST})|Linux version \d)",
    re.IGNORECASE | re.ASCII,
)

log = logging.getLogger(__name__)


class KernelLog:
    """Follows the log on a thread of its own.

    `on_events` gets each batch, and whether all that the log held when it was opened has been read.
    """

    def __init__(
        self, path: Path, clock: Clock, on_events: Callable[[list[DriverEvent], bool], None]
    ) -> None:
        self._clock = clock
        self.path = path
        self.finding: Finding | None = None
        self.ready = asyncio.Event()  # Set once the old lines have been read, or cannot be.
        self._on_events = on_events
        self._thread = JobThread("kernel log")
        self._logger = FindingLogger(log, "The kernel log can be read again.")

    async def run(self) -> None:
        is_backlog = True
        while True:
            batches = _follow(self.path, is_backlog, self._clock)
            try:
                while True:
                    job = self._thread.submit(partial(next, batches))
                    events, is_caught_up = await asyncio.wrap_future(job)
                    self._on_events(events, is_caught_up)
                    if is_caught_up:
                        self._set_finding(None)
            except OSError as error:
                # All lines of a file that does not exist yet will be new.
                is_backlog = not isinstance(error, FileNotFoundError)
                message = f"Cannot read the kernel log {self.path}: {error.strerror}."
                fix = "Check --kernel-log. Reading /dev/kmsg usually needs CAP_SYSLOG."
                self._set_finding(warning(Code.KERNEL_LOG_UNREADABLE, str(self.path), message, fix))
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def _set_finding(self, finding: Finding | None) -> None:
        self.finding = finding
        self._logger.record([finding] if finding else [])
        self.ready.set()


def default_path(host_root: Path) -> Path | None:
    """Return the host's /dev/kmsg, if this process may read it."""
    with suppress(OSError):
        os.close(_open(path := host_root / "dev/kmsg"))
        return path
    return None


def pci_address(bus_id: str) -> str:
    """Return a PCI bus ID as the kernel log writes it, such as 0000:3b:00."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest.partition('.')[0]}"


def parse_line(text: str, offset: int | None, is_backlog: bool, clock: Clock) -> DriverEvent | None:
    """Return the XID or boot that a line reports. `offset` is its place in a regular file."""
    if not (match := _LINE.match(text := text.strip())):
        return None
    # Programs can write to the log too, but never with the kernel's own facility, which is 0.
    if int(match["priority"] or match["raw_priority"] or 0) >> 3:
        return None
    if match["sequence"]:
        line = LogLine(int(match["sequence"]), text, is_backlog)
    else:
        line = LogLine(-1, "" if offset is None else f"{offset} {text}", is_backlog)
    now = clock.monotonic()
    age = max(0, now - int(match["micros"]) / 1e6) if is_backlog and match["micros"] else 0
    device = pci_address(address) if (address := match["address"] or match["lost"]) else BOOT
    xid = int(match["xid"] or FELL_OFF_THE_BUS)
    return DriverEvent(device, xid, clock.time_ns() - round(age * 1e9), now - age, line)


def _follow(path: Path, is_backlog: bool, clock: Clock) -> Iterator[tuple[list[DriverEvent], bool]]:
    """Yield the arguments for `on_events`, forever. This blocks, and raises OSError."""
    has_caught_up = False
    while True:
        with open(_open(path), "rb", buffering=0) as file:
            is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            for lines in _line_batches(path, file.fileno(), is_regular):
                parsed = (
                    parse_line(decode(line), offset if is_regular else None, is_backlog, clock)
                    for offset, line in lines
                    if b"nvrm" in line.lower() or b"Linux version" in line
                )
                if events := [event for event in parsed if event]:
                    yield events, not is_backlog
                elif not lines and not has_caught_up:
                    is_backlog, has_caught_up = False, True
                    yield [], True


def _line_batches(path: Path, fd: int, is_regular: bool) -> Iterator[list[tuple[int, bytes]]]:
    """Yield lines with their offsets, and [] before each wait. This ends if the file is rotated."""
    position, unfinished = 0, b""
    while True:
        try:
            chunk = os.read(fd, READ_BYTES)
        except BrokenPipeError:
            log.warning("The kernel overwrote some of its log before it was read.")
            continue
        except BlockingIOError:
            yield []
            (poller := select.poll()).register(fd, select.POLLIN)
            poller.poll()
            continue
        if not chunk:
            yield []
            if _was_rotated(path, fd, position if is_regular else 0):
                return
            time.sleep(POLL_INTERVAL_SECONDS)
            continue
        *lines, rest = (unfinished + chunk).split(b"\n")
        end, batch = position - len(unfinished), []
        for line in lines:
            batch.append((end := end + len(line) + 1, line[:MAX_LINE_BYTES]))
        position, unfinished = position + len(chunk), rest[:MAX_LINE_BYTES]
        if batch:
            yield batch


def _was_rotated(path: Path, fd: int, position: int) -> bool:
    """Return whether the file was cut to less than has been read, or another has taken its name."""
    opened = os.fstat(fd)
    with suppress(FileNotFoundError):
        return opened.st_size < position or not os.path.samestat(opened, path.stat())
    return False


def _open(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
