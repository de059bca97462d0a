"""The kernel log as a source of XIDs. A file or FIFO stands in for /dev/kmsg."""

import signal

import pytest

from tests.double.machine import Error
from tests.harness import codes, eventually, run
from tests.health.patches import pretend_gvisor
from tests.health.snapshots import (
    HEALTHY,
    UNHEALTHY,
    after_readings,
    event_codes,
    finding_codes,
    health_of,
    wait_for_codes,
    xids,
)
from tests.state.databases import locked


def xid_events(server):
    return [(index, code) for index, code in event_codes(server) if code.startswith("XID_")]


@pytest.mark.parametrize("log", ["kmsg", "plain", "fifo"], indirect=True)
def test_an_xid_that_only_the_log_has_makes_its_gpu_unhealthy(watch, log):
    server = watch()
    assert server.client.config().health.kernel_log == str(log.path)
    log.write("6,1,1,-;eth0: link up\n SUBSYSTEM=net\n\n", "\0" * 20_000 + "\n", log.line(119, 2))
    wait_for_codes(server, ["XID_119"], 2)
    assert server.fresh().summary.healthy_count == 3


def test_an_xid_that_both_sources_report_is_one_event(machine, watch, log):
    server = watch()
    machine.raise_xid(machine.gpus[0], 79)
    wait_for_codes(server, ["XID_79"])
    lost = "4,99,1,-;NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.\n"
    log.write(log.line(79), lost, log.line(31))
    eventually(lambda: 31 in xids(server.fresh()))
    assert xid_events(server) == [(0, "XID_79"), (0, "XID_31")]


@pytest.mark.parametrize("log", ["kmsg", "plain", "fifo"], indirect=True)
def test_old_lines_are_history_and_those_from_while_the_server_was_away_count(watch, log):
    log.write(log.line(79), log.line(79))
    server = watch()
    assert health_of(server.fresh()) == (HEALTHY, [])
    assert xid_events(server) == [(0, "XID_79")]
    server.stop(signal.SIGKILL)

    log.raise_xid(119)
    log.raise_xid(120, 1)
    server = watch()
    snapshot = server.client.snapshot()
    assert [health_of(snapshot, n) for n in (0, 1)] == [
        (UNHEALTHY, [f"XID_{n}"]) for n in (119, 120)
    ]
    assert xid_events(server) == [(0, "XID_79"), (0, "XID_119"), (1, "XID_120")]


@pytest.mark.parametrize("log", ["kmsg", "plain", "fifo"], indirect=True)
def test_a_line_that_was_read_does_not_bring_a_cleared_fault_back(machine, watch, log):
    server = watch()
    log.write(line := log.line(119))
    wait_for_codes(server, ["XID_119"])
    server.stop()
    run("clear-faults", 0, **machine.environment)
    server = watch()
    if log.path.is_fifo():  # This is what `cat /dev/kmsg` does at each start.
        log.write(line)
    log.raise_xid(31)
    eventually(lambda: 31 in xids(server.fresh()))
    assert health_of(server.fresh()) == (HEALTHY, [])
    assert xid_events(server) == [(0, "XID_119"), (0, "XID_31")]


def test_after_a_reboot_the_sequence_numbers_start_again(machine, watch, log):
    machine.reboot()
    server = watch()
    log.write(*(log.line(119) for _ in range(5)))
    wait_for_codes(server, ["XID_119"])
    server.stop()
    machine.reboot()
    log.path.write_text("4,2,1,-;NVRM: Xid (PCI:0000:18:00): 143, pid=7\n")
    assert health_of(watch().fresh()) == (UNHEALTHY, ["XID_143"])


@pytest.mark.parametrize("log", ["plain"], indirect=True)
def test_in_a_file_that_outlasts_reboots_only_the_latest_boot_counts(machine, watch, log):
    watch().stop()
    log.write(log.line(79), "[    0.000000] Linux version 6.8.0\n", log.line(143, 1))
    machine.reboot()
    server = watch()
    assert [health_of(server.fresh(), n) for n in (0, 1)] == [
        (HEALTHY, []),
        (UNHEALTHY, ["XID_143"]),
    ]
    assert xid_events(server) == [(0, "XID_79"), (1, "XID_143")]


@pytest.mark.parametrize("log", ["plain"], indirect=True)
def test_a_storm_while_the_server_is_away_does_not_make_it_lose_its_place(watch, log):
    log.write(log.line(79), log.line(13))
    watch().stop()
    log.write(*(log.line(13) for _ in range(500)))
    assert health_of(watch().fresh()) == (HEALTHY, [])


def test_old_lines_wait_for_a_database_that_is_slow_to_open(machine, watch, log):
    watch().stop()
    log.raise_xid(119)
    with locked(machine.state_dir):
        server = watch()
        # A line counts as old until the server has opened the log, which a harmless XID shows.
        eventually(lambda: log.raise_xid(13, 2) or xids(server.client.snapshot(), 2))
        log.raise_xid(120, 1)
        wait_for_codes(server, ["XID_120", "FAULTS_UNKNOWN"], 1)
    wait_for_codes(server, ["XID_119"])


def test_a_new_line_counts_although_another_server_has_read_it_first(machine, serve, watch, log):
    first, pause = watch(), machine.directory / "pause"
    first.sync_state()
    pause.touch()
    # With a hidden GPU, a server takes no line until the driver has said which GPU it is about.
    late = serve("--kernel-log", log.path, "--pause-file", pause, CUDA_VISIBLE_DEVICES="0,1")
    late.sync_state()
    log.raise_xid(54)
    wait_for_codes(first, ["XID_54"])
    first.sync_state(), late.sync_state()
    pause.unlink()
    wait_for_codes(late, ["XID_54"])


def test_an_xid_during_a_pause_is_not_cleared_by_a_reset_that_may_have_come_first(
    machine, watch, log, tmp_path
):
    server = watch("--pause-file", pause := tmp_path / "pause")
    pause.touch()
    eventually(lambda: server.client.config().server.findings)
    machine.gpus[0].millijoules = 10
    machine.save()
    log.raise_xid(143)
    eventually(lambda: xid_events(server))
    pause.unlink()
    eventually(server.fresh)
    assert health_of(after_readings(server)) == (UNHEALTHY, ["XID_143"])


def test_a_line_is_matched_to_a_gpu_that_was_lost_before_the_server_started(machine, watch, log):
    watch().stop()
    log.raise_xid(79, 3)
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[3])
    assert xid_events(watch()) == [(3, "XID_79")]


def test_a_storm_does_not_hide_a_fatal_xid_and_a_hidden_gpus_lines_stay_hidden(watch, log):
    watch(CUDA_VISIBLE_DEVICES="0").stop()
    log.write(log.line(119), log.line(79, 1), *(log.line(31) for _ in range(20_000)))
    server = watch(CUDA_VISIBLE_DEVICES="0")
    wait_for_codes(server, ["XID_119"])
    assert set(xid_events(server)) == {(0, "XID_119"), (0, "XID_31")}
    assert "79" not in [word.strip(":.") for word in server.log.split()]


def test_the_log_may_be_absent_at_first_and_rotated_later(serve, tmp_path, log):
    server = serve("--kernel-log", path := tmp_path / "kern.log")
    assert finding_codes(server) == ["KERNEL_LOG_UNREADABLE"]
    assert "No such file" in server.log
    path.write_text(log.line(119))
    wait_for_codes(server, ["XID_119"])
    eventually(lambda: finding_codes(server) == ["XID_119"])
    path.rename(tmp_path / "kern.log.1")
    path.write_text(log.line(120, 1) + "padding\n" * 50)
    wait_for_codes(server, ["XID_120"], 1)
    path.write_text(log.line(140, 2))
    wait_for_codes(server, ["XID_140"], 2)


def test_the_default_is_kmsg_under_the_host_root(machine, serve):
    assert serve().client.config().health.kernel_log == ""
    (machine.directory / "dev").mkdir()
    (path := machine.directory / "dev/kmsg").touch()
    assert serve().client.config().health.kernel_log == str(path)
    assert serve("--simulate").client.config().health.kernel_log == ""


def codes_after_all_lines(server, log):
    """Return the first GPU's conditions, once the server has read all that the log holds."""
    log.raise_xid(43, 2)
    eventually(lambda: 43 in xids(server.client.snapshot(), 2))
    return codes(server.fresh().gpus[0])


@pytest.mark.parametrize("patch", [None, pretend_gvisor])
def test_the_sequence_numbers_of_an_earlier_boot_hide_no_new_line(machine, watch, log, patch):
    machine.reboot()
    earlier = log.line(13).replace("4,1,", "4,5000,")
    log.write(earlier, log.record("Linux version 6.8.0") * (not patch))
    watch(patch=patch).stop()
    log.path.write_text("")
    server = watch(patch=patch)
    log.raise_xid(79)
    assert codes_after_all_lines(server, log) == ["XID_79"]


@pytest.mark.parametrize("log", ["fifo"], indirect=True)
def test_a_numbered_line_that_is_fed_again_counts_once(machine, watch, log):
    server = watch()
    log.write(line := log.line(119))
    wait_for_codes(server, ["XID_119"])
    server.sync_state()
    run("clear-faults", 0, **machine.environment)
    wait_for_codes(server, [])
    log.write(line)
    assert codes_after_all_lines(server, log) == []


@pytest.mark.parametrize("log", ["plain"], indirect=True)
def test_a_storm_does_not_make_a_server_with_a_locked_database_lose_its_place(machine, watch, log):
    log.write(log.line(119), log.line(13))
    watch().stop()
    log.write(log.line(13) * 200)
    with locked(machine.state_dir):
        server = watch()
        # A line counts as an old one, and waits for the database, until the log has been opened.
        eventually(lambda: log.raise_xid(43, 2) or 43 in xids(server.client.snapshot(), 2))
    wait_for_codes(server, [])


@pytest.mark.parametrize("log", ["plain"], indirect=True)
@pytest.mark.parametrize("damage", ["\0" * 9000, "Dec 25 03:00:01 n kernel: pci: AE"], ids=len)
@pytest.mark.parametrize("appears_late", [False, True])
def test_what_a_crash_leaves_does_not_hide_the_next_boot(watch, log, damage, appears_late):
    watch().stop()
    log.write(log.line(79), damage, "Dec 25 03:10:00 n kernel: [    0.000000] Linux version 6.8\n")
    elsewhere = log.path.rename(log.path.with_name("elsewhere")) if appears_late else log.path
    server = watch()
    elsewhere.rename(log.path)
    assert codes_after_all_lines(server, log) == []


def test_a_rotated_file_is_read_until_its_logger_turns_to_the_new_one(watch, log):
    server = watch()
    log.path.rename(log.path.with_name("kern.log.1"))
    log.path.touch()
    for index in (1, 3):  # The server has looked at the new file between these two.
        log.raise_xid(119, index)
        wait_for_codes(server, ["XID_119"], index)
    log.raise_xid(79)
    log.path.write_text(log.line(48, 2))
    wait_for_codes(server, ["XID_48"], 2)
    assert codes(server.fresh().gpus[0]) == ["XID_79"]
