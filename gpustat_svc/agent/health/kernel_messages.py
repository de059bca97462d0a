"""Turns the NVIDIA driver's lines in the kernel log into events, whichever logger wrote them."""

import re
from typing import NamedTuple

from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind, LogLine
from gpustat_svc.agent.health import xids
from gpustat_svc.agent.health.rules import ACTIONS_THAT_NEED_A_RESET

# A line without one of these, in any letter case, is of no interest.
KEYWORDS = (b"nvrm", b"sxid", b"linux version")


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)


_ADDRESS = "(?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
_START = _pattern(r"NVRM: |(?:nvidia-nvswitch\d*: )?SXid |Linux version \d")
_XID = _pattern(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (?P<xid>\d{{1,4}})\b")
_SXID = _pattern(
    rf"(?:\S+: )?SXid \((?:PCI:)?{_ADDRESS}[^)]*\): (?P<xid>\d{{1,6}}), *(?P<word>\S*)"
)
_ANY_XID = _pattern(r"NVRM: Xid\b|(?:\S+: )?SXid ")
# The process comes right after the XID's number, unless the driver writes pid='<unknown>'. See
# kernel_rc.c in https://github.com/NVIDIA/open-gpu-kernel-modules
_PROCESS = _pattern(r", pid=(?P<pid>[1-9]\d{0,8})\b(?:, name=(?P<name>.{1,100}?)(?:, |,?$))?")
_MIG_INSTANCE = _pattern(r" GPU-I:(?P<gpu>\d{1,4})(?: GPU-CI:(?P<compute>\d{1,4}))?\)")
_ABOUT_A_GPU = _pattern(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_ADDRESS}")
_FAILED_START = _pattern(r"RmInitAdapter failed|rm_init_adapter failed")
_FELL_OFF = _pattern(r"fallen off the bus")
# The process's name is the user's to choose, so the words that count are the last such in the line.
_NVLINK_WORD = _pattern(r".*\s(?P<word>(?:Non-?)?fatal)\b")
_NEW_ACTION = _pattern(r".* to 0x(?P<action>[0-9a-f]+)")
# One record says on three lines that a GPU has fallen off the bus, and names it on the first.
_RECORD_LINES = 3
# The log's clock may be ahead of the uptime by this fraction of it, plus these seconds.
_CLOCK_DRIFT, _CLOCK_OFFSET_SECONDS = 0.01, 60

# This is the prefix of /dev/kmsg: https://www.kernel.org/doc/Documentation/ABI/testing/dev-kmsg
_KMSG = _pattern(r"(?P<priority>\d{1,4}),(?P<sequence>\d{1,18}),(?P<micros>\d{1,18}),[^;]*;")
_SINCE_BOOT = _pattern(r"\[ *(?P<seconds>\d{1,9})\.\d{6}\]")
_PRIORITY = _pattern(r"<(?P<priority>\d{1,4})>")
_COLOR = _pattern(r"\x1b\[[0-9;]*m")
# These are what Talos, `dmesg -x` and socklog write for the facility, and times in brackets.
_FACILITY_AND_TIMES = _pattern(r"^\S+: kern: \w+:|\bkern *[:.] *\w+ *:|\[[^][]*\d[^][]*\]:?")
_KERNEL_TAG = _pattern(r"(?:^|\s)kernel(?::|(?: -)+)\s*$")
_PROGRAM_TAG = _pattern(r"[a-z][\w.-]* *:(?:\s|$)")
_PROGRAM_WITH_PID = _pattern(r"\w\[\d+\]:")
# After a crash, the next boot's first line can follow half of another.
_BOOT_AFTER_CRASH = _pattern(r"(.*?kernel: ).*kernel: \[ *0\.0+\] Linux version \d")
_CONTINUATION = " " * 8  # Loggers indent the later lines of a message at least this far.
_ONLY_A_TIME = _pattern(r"(?:[^a-z]|(?<=\d)[TZ])*$")


class LineWithProcess(LogLine):
    """An XID's line that names a process."""

    pid: int
    name: str
    mig_instance: tuple[int, int | None] | None  # The GPU instance, and perhaps the compute one.


class OldFile(NamedTuple):
    """The file that a line is from, if the line was there before the file was opened."""

    written_ns: int  # When it had last been written.
    is_rotated: bool


class _Message(NamedTuple):
    """What a line says, in the terms of `DriverEvent`."""

    kind: DriverEventKind
    address: str = ""
    xid: int | None = None
    is_fatal: bool | None = None


class LineParser:
    """Parses the lines of one log, in order. `boot_time` is the host's, in Unix time, if known."""

    def __init__(self, clock: Clock, boot_time: int | None = None) -> None:
        self._clock = clock
        self._boot_time = boot_time
        # The clocks are compared only once, so that old lines cannot change places by their times.
        self._boot_ns = clock.time_ns() - round(clock.monotonic() * 1e9)
        self._record = ("", 0)  # The GPU that a record has named, and how many lines may follow.
        self._last_prefix = ""

    def parse(
        self, text: str, offset: int | None, *, is_backlog: bool, file: OldFile | None = None
    ) -> list[DriverEvent]:
        """Return the events in a line. `offset` is its place in a regular file."""
        is_continuation, text = text.startswith(_CONTINUATION), _COLOR.sub("", text).strip()
        if not (start := _START.search(text)):
            return []
        prefix, words = text[: start.start()], text[start.start() :]
        if words.startswith("Linux") and (after_crash := _BOOT_AFTER_CRASH.match(text)):
            prefix = after_crash[1]
        if is_continuation and not prefix:  # It may be of a program's message.
            messages = self._continue_record(words)
            text = self._last_prefix + text  # It has no time of its own to be recognised by.
        elif is_kernels := _is_from_the_kernel(prefix):
            messages = self._messages(words)
        else:
            is_unclear = is_kernels is None and _ANY_XID.match(words)
            messages = [_Message(DriverEventKind.NOT_UNDERSTOOD)] if is_unclear else []
        self._last_prefix = text.removesuffix(words)
        if messages and file and self._is_of_earlier_boot(self._last_prefix, file):
            messages.append(_Message(DriverEventKind.BOOT))
        now, age = self._clock.monotonic(), 0.0
        if kmsg := _KMSG.match(prefix):
            line = LogLine(int(kmsg["sequence"]), text, is_backlog)
            age = max(0, now - int(kmsg["micros"]) / 1e6) if is_backlog else 0
        else:
            line = LogLine(-1, "" if offset is None else f"{offset} {text}", is_backlog)
        if file and file.is_rotated:
            line = line._replace(rotated_ns=file.written_ns)
        line = _with_process(line, words)
        time_ns = self._boot_ns + round((now - age) * 1e9) if age else self._clock.time_ns()
        return [
            DriverEvent(
                address and pci_address(address), xid, time_ns, now - age, line, kind, fatal
            )
            for kind, address, xid, fatal in messages
        ]

    def _is_of_earlier_boot(self, prefix: str, file: OldFile) -> bool:
        """Return whether a line's time, or its file's, shows that it is from an earlier boot.

        This is for a log in which the first line of this boot has not appeared.
        """
        if self._boot_time is None:
            return False
        uptime, seconds = self._clock.time_ns() / 1e9 - self._boot_time, 0.0
        if kmsg := _KMSG.match(prefix):
            seconds = int(kmsg["micros"]) / 1e6
        elif since_boot := _SINCE_BOOT.search(prefix):
            seconds = int(since_boot["seconds"])
        is_in_the_future = seconds > uptime * (1 + _CLOCK_DRIFT) + _CLOCK_OFFSET_SECONDS
        return is_in_the_future or file.written_ns < self._boot_time * 10**9

    def _messages(self, words: str) -> list[_Message]:
        if found := _XID.match(words):
            xid = int(found["xid"])
            return _xid_messages(found["address"], xid, _is_fatal(xid, words[found.end() :]))
        if found := _SXID.match(words):
            word = found["word"].rstrip(",").lower()
            if word in ("severity", "data"):  # These lines give details of the one before.
                return []
            message = (found["address"], int(found["xid"]), word == "fatal")
            return [_Message(DriverEventKind.SXID, *message)]
        if _ANY_XID.match(words):
            return [_Message(DriverEventKind.NOT_UNDERSTOOD)]
        if not words.upper().startswith("NVRM"):
            return [_Message(DriverEventKind.BOOT)]
        if found := _ABOUT_A_GPU.match(words):
            self._record = (found["address"], _RECORD_LINES)
            if _FAILED_START.search(words):
                return [_Message(DriverEventKind.GPU_FAILED, found["address"])]
        return self._continue_record(words)

    def _continue_record(self, words: str) -> list[_Message]:
        address, lines_left = self._record
        has_fallen_off = lines_left > 0 and _FELL_OFF.search(words)
        self._record = (address, 0 if has_fallen_off else lines_left - 1)
        return _xid_messages(address, xids.FELL_OFF_THE_BUS, None) if has_fallen_off else []


def pci_address(bus_id: str) -> str:
    """Return a PCI bus ID as the kernel log writes it, such as 0000:3b:00."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest.partition('.')[0]}"


def _is_from_the_kernel(prefix: str) -> bool | None:
    """Return whether this is what a logger puts before the kernel's words, or None if unclear.

    Programs can write to the log too, and other kernel messages quote text that users choose.
    """
    if numbered := _KMSG.match(prefix) or _PRIORITY.match(prefix):
        if int(numbered["priority"]) >> 3:  # The kernel's facility is 0, which no program can use.
            return False
        prefix = prefix[numbered.end() :]
        if numbered.re is _KMSG:
            return not prefix
    if _PROGRAM_WITH_PID.search(prefix):
        return False
    prefix = _FACILITY_AND_TIMES.sub(" ", prefix)
    tag = _KERNEL_TAG.search(prefix)
    if _PROGRAM_TAG.search(prefix[: tag.start()] if tag else prefix):
        return False
    return True if tag or _ONLY_A_TIME.match(prefix) else None


def _with_process(line: LogLine, words: str) -> LogLine:
    """Return a line with the process that its words name, if they are an XID's and name one."""
    if not (head := _XID.match(words)) or not (found := _PROCESS.match(words, head.end())):
        return line
    named, name = LineWithProcess(*line), found["name"] or ""
    named.pid, named.name = int(found["pid"]), "" if name == "<unknown>" else valid_unicode(name)
    named.mig_instance = None
    if ids := _MIG_INSTANCE.search(head[0]):
        named.mig_instance = int(ids["gpu"]), int(ids["compute"]) if ids["compute"] else None
    return named


def _is_fatal(xid: int, words: str) -> bool | None:
    """Return what the words after an XID's number say of it, if they say anything."""
    if xid in xids.NVLINK_XIDS and (found := _NVLINK_WORD.match(words)):
        return found["word"].lower() == "fatal"
    if xid == xids.RECOVERY_ACTION_CHANGED and (found := _NEW_ACTION.match(words)):
        action = int(found["action"], 16)
        return action in ACTIONS_THAT_NEED_A_RESET or (None if action else False)
    return None


def _xid_messages(address: str, xid: int, is_fatal: bool | None) -> list[_Message]:
    messages = [_Message(DriverEventKind.XID, address, xid, is_fatal)]
    if xid == xids.FELL_OFF_THE_BUS:  # NVML may never list that GPU, so this concerns the node too.
        messages.append(_Message(DriverEventKind.GPU_FAILED, address))
    return messages
