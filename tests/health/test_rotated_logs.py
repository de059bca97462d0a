"""A kernel log that is rewritten, or is rotated while no server runs."""

import os
import time

import pytest

from tests.health.snapshots import all_codes, finding_codes, wait_for_codes
from tests.launcher import COMMAND
from tests.prerequisites import program

pytestmark = pytest.mark.parametrize("log", ["kmsg", "dmesg"], indirect=True)


@pytest.mark.parametrize("suffix", [".1", "-20261227"])
def test_unread_lines_of_a_rotated_file_count(watch, log, suffix):
    watch().stop()
    log.raise_xid(119)
    log.rotate(suffix)
    log.raise_xid(143, 1)
    assert all_codes(watch()) == [["XID_119"], ["XID_143"], [], []]


def test_a_rotated_file_is_resumed_where_the_server_stopped(watch, log, clear):
    server = watch()
    log.raise_xid(119)
    wait_for_codes(server, ["XID_119"])
    server.stop()
    clear()
    log.raise_xid(143)
    log.rotate()
    server = watch()
    assert all_codes(server) == [["XID_143"], [], [], []]
    server.stop()
    clear()
    assert all_codes(watch()) == [[], [], [], []]


def test_rotated_files_are_read_from_the_oldest_on(watch, log):
    watch().stop()
    log.write(log.line(119), log.record("Linux version 6.8.0"), log.line(120, 1))
    older = log.rotate(".2")
    log.raise_xid(143, 2)
    newer = log.rotate(".1")
    os.utime(newer, ns=(0, older.stat().st_mtime_ns + 10**9))
    assert all_codes(watch()) == [[], ["XID_120"], ["XID_143"], []]


def test_a_file_from_before_the_first_start_never_counts(watch, log):
    log.raise_xid(119)
    away = log.rotate(".away")  # Like a server of version 0.2.0, the first one does not read it.
    watch().stop()
    away.rename(f"{log.path}.1")
    assert all_codes(watch()) == [[], [], [], []]


def test_an_unread_line_that_was_cleared_stays_cleared(watch, log, clear):
    server = watch()
    log.raise_xid(119)
    wait_for_codes(server, ["XID_119"])
    server.stop()
    log.raise_xid(119)
    log.rotate()
    clear()
    assert all_codes(watch()) == [[], [], [], []]


@pytest.mark.parametrize("is_running", [False, True])
def test_the_old_lines_of_a_rewritten_file_do_not_count_again(watch, log, clear, is_running):
    server = watch()
    log.write(log.record("The kernel will soon drop this line." * 9), old := log.line(119))
    wait_for_codes(server, ["XID_119"])
    server.sync_state()
    clear()
    wait_for_codes(server, [])
    if not is_running:
        server.stop()
    log.path.write_text(old + log.line(143, 1))
    server = server if is_running else watch()
    wait_for_codes(server, ["XID_143"], 1)
    assert all_codes(server) == [[], ["XID_143"], [], []]


def test_a_line_counts_although_an_earlier_boot_had_the_same_one(watch, log):
    watch().stop()
    log.write(line := log.line(119), log.record("Linux version 6.8.0"), line)
    assert all_codes(watch()) == [["XID_119"], [], [], []]


@pytest.mark.parametrize("is_created", [False, True])
def test_a_rotated_file_is_followed_while_its_logger_has_it_open(watch, log, is_created):
    watch().stop()
    log.raise_xid(119)
    log.path.rename(f"{log.path}.1")
    if is_created:
        log.path.touch()
    server = watch()
    assert all_codes(server) == [["XID_119"], [], [], []]
    log.raise_xid(120, 1)
    wait_for_codes(server, ["XID_120"], 1)
    log.path.write_text(log.line(143, 2))
    wait_for_codes(server, ["XID_143"], 2)


def test_an_old_file_that_was_unpacked_by_hand_is_not_taken_for_the_newest(watch, log):
    old_lines = log.line(120, 1) + log.record("Linux version 6.8.0") + log.line(143, 2)
    watch().stop()
    log.raise_xid(119)
    newest = log.rotate()
    for suffix in (".2", ".2-20261231"):
        (copy := log.path.with_name(log.path.name + suffix)).write_text(old_lines)
        os.utime(copy, ns=(0, newest.stat().st_mtime_ns + 10**9))
    assert all_codes(watch()) == [["XID_119"], [], [], []]


def test_a_file_that_is_rewritten_without_getting_shorter_is_read_again(watch, log):
    log.write(log.record("The kernel will soon drop this line." * 9))
    server = watch()
    with log.path.open("r+") as file:  # The server must not catch it while it is empty.
        file.write(log.line(119) + log.record("This is the newest line." * 12))
    wait_for_codes(server, ["XID_119"])


@pytest.mark.parametrize("sign", ["the file's time", "the line's time"])
def test_an_earlier_boots_lines_are_known_before_the_logger_marks_the_boot(
    machine, watch, log, sign
):
    watch().stop()
    machine.reboot()
    booted = int(time.time() - time.monotonic())
    machine.write_file("proc/stat", f"cpu 0\nbtime {booted}\n")
    if sign == "the file's time":
        log.raise_xid(119)
        os.utime(log.path, (0, booted - 1))
    else:
        log.write(log.record("NVRM: Xid (PCI:0000:18:00): 119", 2 * time.monotonic() + 100))
        log.raise_xid(120, 1)
    server = watch()
    log.raise_xid(143, 2)
    wait_for_codes(server, ["XID_143"], 2)
    assert all_codes(server)[:2] == [[], [] if sign == "the file's time" else ["XID_120"]]


def test_a_rotated_file_that_cannot_be_read_is_named(watch, log):
    log.rotate().chmod(0)
    log.raise_xid(13)
    as_anybody = [program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    server = watch(command=[*as_anybody, COMMAND] if os.geteuid() == 0 else [COMMAND])
    (finding,) = server.client.config().health.findings
    assert finding.message == f"Cannot read the kernel log {log.path}.1: Permission denied."


def test_a_directory_or_a_fifo_with_such_a_name_is_passed_over(watch, log):
    watch().stop()
    os.mkfifo(f"{log.path}.1")
    log.path.with_name(f"{log.path.name}.2").mkdir()
    log.raise_xid(119)
    assert finding_codes(watch()) == ["XID_119"]
