"""A kernel log that is rewritten, or is rotated while no server runs."""

import os

import pytest

from tests.health.snapshots import all_codes, finding_codes, wait_for_codes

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


def test_a_directory_or_a_fifo_with_such_a_name_is_passed_over(watch, log):
    watch().stop()
    os.mkfifo(f"{log.path}.1")
    log.path.with_name(f"{log.path.name}.2").mkdir()
    log.raise_xid(119)
    assert finding_codes(watch()) == ["XID_119"]
