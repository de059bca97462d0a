"""The forms that the driver's lines take in the kernel log."""

import pytest

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.health.kernel_messages import LineParser
from gpustat_svc.agent.health.log_cursors import identity

ADDRESS = "0000:3b:00"
HEAD = f"NVRM: Xid (PCI:{ADDRESS}):"
XID = f"{HEAD} 119, pid=7, name=python3, Timeout waiting for RPC from GSP0!"
SWITCH = f"nvidia-nvswitch1: SXid (PCI:{ADDRESS}.0):"
FELL_OFF = [("XID", 79, None), ("GPU_FAILED", None, None)]
UNCLEAR = [("NOT_UNDERSTOOD", None, None)]
KERNELS_PREFIXES = [
    "",
    "4,912,5000,-;",
    "4,912,5000,-,caller=T1;",
    "[ 5123.000456] ",
    "<4>[ 5123.000456] ",
    "[ 5123.000456][ T1234] ",
    "[ 5123.000456 <    0.000012>] ",
    "[Fri Dec 25 03:00:00 2026] ",
    "[Dec25 03:00] ",
    "\x1b[32m[ 5123.000456] \x1b[0m\x1b[33m",
    "2026-12-25T03:00:00,287197+00:00 ",
    "kern  :warn  : 2025-01-21T04:41:44,287197+00:00 ",
    "kern  :err   : [ 5123.000456] ",
    "10.0.0.1: kern: warning: [2026-12-25T03:00:00.1Z]: ",
    "Dec  5 03:00:00 node1 kernel: [ 5123.000456] ",
    "déc. 05 03:00:00 node1 kernel: ",
    "Dec  5 03:00:00 kernel: ",
    "2026-12-25T03:00:00.28719 kern.warn: [ 5123.000456] ",
    "gpu-a: kern: warning: [2026-12-25T03:00:00.1Z]: ",
    "Dec  5 03:00:00 node1 kern.warn kernel: ",
    "2026-12-25T03:00:00+00:00 node1 kernel: ",
    "1737434504.287197 node1 kernel: ",
    "[ 5123.000456] node1 kernel: ",
    "Fri 2026-12-25 03:00:00 UTC node1 kernel: ",
    "<4>1 2026-12-25T03:00:00Z node1 kernel - - - [ 5123.000456] ",
]


def parsed(*lines):
    parser = LineParser(Clock())
    events = [event for line in lines for event in parser.parse(line, None, is_backlog=False)]
    assert {event.device for event in events} <= {ADDRESS, ""}
    return [(event.kind.name, event.xid, event.is_fatal) for event in events]


@pytest.mark.parametrize("prefix", KERNELS_PREFIXES)
def test_the_kernels_lines_are_read_whichever_logger_wrote_them(prefix):
    assert parsed(f"{prefix}{XID}\r") == [("XID", 119, None)]
    assert parsed(f"{prefix}{SWITCH} 20034, Fatal, Link 48") == [("SXID", 20034, True)]
    assert parsed(f"{prefix}Linux version 6.8.0") == [("BOOT", None, None)]


@pytest.mark.parametrize(
    "prefix",
    [
        "12,1,1,-;",
        "<12>[ 5123.000456] ",
        "user  :warn  : [ 5123.000456] ",
        '5,1,1,-;audit: name="/tmp/ kernel: ',
        "5,1,1,-;x kernel: ",
        "Dec 25 03:00:00 node1 alice: ",
        "Dec 25 03:00:00 node1 alice: kernel: ",
        "Dec 25 03:00:00 node1 python3: Dec 18 02:00:00 node7 kernel: ",
        " " * 38,
        "Dec 25 03:00:00 node1 kernel[4121]: ",
        "1737434504.287197 node1 python3[4121]: [ 5123.000456] ",
        'Dec 25 03:00:00 node1 kernel: audit: comm="',
        "[ 5123.000456] python3[4121]: ",
    ],
)
def test_what_a_program_logs_does_not_count(prefix):
    assert parsed(f"{prefix}{XID}") == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("NVRM: Xid (0000:3B:00): 31, Ch 00000008", [("XID", 31, None)]),
        (f"NVRM: Xid (PCI:{ADDRESS} GPU-I:05 GPU-CI:00): 94, pid=7", [("XID", 94, None)]),
        (f"{HEAD} 45, pid=7, caused by previous Xid 79", [("XID", 45, None)]),
        (f"{HEAD} 79, pid='<unknown>', GPU has fallen off the bus.", FELL_OFF),
        (f"NVRM: GPU {ADDRESS}.0: GPU has fallen off the bus.", FELL_OFF),
        (rf"NVRM: The NVIDIA GPU {ADDRESS}.0\x0aNVRM: has\x0aNVRM: fallen off the bus", FELL_OFF),
        (f"NVRM: GPU {ADDRESS}.0: RmInitAdapter failed! (0x22:0x56:894)", FELL_OFF[1:]),
        (f"{HEAD} 149, NETIR_LINK_EVT Fatal   XC0 i0 Link 04", [("XID", 149, True)]),
        (f"{HEAD} 145, pid=7, name=job, RLW_RXPIPE Nonfatal XC0", [("XID", 145, False)]),
        (f"{HEAD} 145, pid=7, name=a Fatal b, RLW_RXPIPE Nonfatal XC0", [("XID", 145, False)]),
        (f"{HEAD} 13, pid=7, name=a Fatal b, Graphics Exception", [("XID", 13, None)]),
        (f"{HEAD} 154, changed from 0x0 (None) to 0x1 (GPU Reset Required)", [("XID", 154, True)]),
        (f"{HEAD} 154, changed from 0x0 (None) to 0x3 (Drain P2P)", [("XID", 154, None)]),
        (f"{HEAD} 154, changed from 0x1 (GPU Reset Required) to 0x0 (None)", [("XID", 154, False)]),
        (f"{SWITCH} 12028, Non-fatal, Link 32 egress", [("SXID", 12028, False)]),
        (f"{SWITCH} 20034, Severity 1 Engine instance 48", []),
        (f"{SWITCH} 20034, Data {{0x10000000}}", []),
        (f"NVRM: GPU at PCI:{ADDRESS}: GPU-a0c0ffee", []),
        (f"{HEAD} 79000000000, pid=7", UNCLEAR),
        ("NVRM: Xid 79 on the first GPU", UNCLEAR),
        (f'{{"MESSAGE":"{XID}"}}', UNCLEAR),
    ],
)
def test_the_drivers_words(line, expected):
    assert parsed(line) == expected


@pytest.mark.parametrize("later_prefix", ["               ", "Dec  5 03:00:00 node1 kernel: "])
def test_a_record_of_three_lines_is_one_xid_79(later_prefix):
    first = f"[ 5123.000456] NVRM: The NVIDIA GPU {ADDRESS}.0"
    middle = f"{later_prefix}NVRM: (PCI ID: 10de:2330) installed in this system has"
    last = f"{later_prefix}NVRM: fallen off the bus and is not responding to commands."
    assert parsed(first, middle, last, last) == FELL_OFF
    assert parsed(first, middle, middle, last) == parsed(last) == []


@pytest.mark.parametrize(
    ("prefix", "has_microseconds"),
    [
        ("[ 5123.000456] ", True),
        ("2026-12-25T03:00:00,000456+00:00 ", True),
        ("2026-12-25T03:00:00.000456+00:00 node1 kernel: ", True),
        ("Dec 25 03:00:00 node1 kernel: ", False),
    ],
)
def test_only_a_line_with_microseconds_is_recognised_at_another_offset(prefix, has_microseconds):
    parser = LineParser(Clock())
    lines = [parser.parse(prefix + XID, offset, is_backlog=True)[0].log_line for offset in (99, 7)]
    assert (identity(lines[0].text) == identity(lines[1].text)) == has_microseconds
