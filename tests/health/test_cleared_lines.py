"""`clear-faults` while the server is stopped, as it must be for a reset, and the log goes on."""

import pytest

from tests.harness import eventually, run
from tests.health.snapshots import all_codes, event_codes, node_faults, wait_for_codes

both_forms = pytest.mark.parametrize("log", ["kmsg", "dmesg"], indirect=True)


@pytest.fixture
def stopped(watch, log):
    """A server has stored XID 119 of the first GPU, and the driver has repeated it since."""
    server = watch()
    log.raise_xid(119)
    wait_for_codes(server, ["XID_119"])
    server.stop()
    log.raise_xid(119)


@both_forms
@pytest.mark.parametrize("repeats", [0, 500])
def test_lines_from_before_the_clearing_are_only_events(stopped, watch, log, clear, repeats):
    log.write(*(log.line(119) for _ in range(repeats)))
    assert clear().stderr == ""
    server = watch()
    assert all_codes(server) == [[], [], [], []]
    assert (0, "XID_119") in event_codes(server)
    server.stop()
    assert all_codes(watch()) == [[], [], [], []]


@both_forms
def test_a_line_from_after_the_clearing_counts(stopped, watch, log, clear):
    clear()
    log.raise_xid(119)
    assert all_codes(watch()) == [["XID_119"], [], [], []]


@both_forms
def test_unread_faults_of_the_named_gpu_alone_are_cleared_and_named(stopped, watch, log, clear):
    log.write(log.line(143), log.line(119, 1), log.line(119), log.line(13), log.line(119, 1))
    log.raise_xid(154, words="GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset)")
    assert clear().stdout.endswith(" cleared XID_119, XID_143, XID_13, XID_154.\n")
    assert all_codes(watch()) == [[], ["XID_119"], [], []]


@both_forms
def test_a_fault_that_only_the_log_has_is_not_cleared_in_silence(watch, log, clear):
    watch().stop()
    for _ in range(2):
        log.raise_xid(119)
        assert clear().stdout.endswith(" cleared XID_119.\n")
        assert clear().stdout.endswith("It has no stored faults.\n")
    server = watch()
    assert all_codes(server) == [[], [], [], []]
    assert event_codes(server).count((0, "FAULTS_CLEARED")) == 2


@both_forms
def test_lines_that_a_server_would_only_list_are_not_named(machine, watch, log, clear):
    machine.save()
    log.raise_xid(119)
    assert "no stored faults" in clear("0000:18:00.0").stdout
    watch().stop()
    assert "no stored faults" in clear().stdout
    log.write(log.line(120), log.record("Linux version 6.8.0"))
    assert "no stored faults" in clear().stdout


@pytest.mark.parametrize("log", ["dmesg"], indirect=True)
def test_another_log_than_the_servers_gets_a_warning_and_undoes_nothing(
    machine, stopped, watch, clear
):
    machine.write_file("dev/kmsg", "4,1,100,-;NVRM: Xid (PCI:0000:18:00): 119, pid=7\n")
    result = run("clear-faults", 0, "--host-root", machine.directory, **machine.environment)
    assert "The server has read a file, and no --kernel-log is given." in result.stderr
    clear()
    clear(path=machine.directory / "dev/kmsg")
    assert all_codes(watch()) == [[], [], [], []]


@pytest.mark.parametrize("log", ["dmesg"], indirect=True)
def test_a_record_of_several_lines_has_the_time_of_its_first(watch, log, clear):
    def fall_off():
        later_lines = ("(PCI ID: 10de:2330) installed in this system has", "fallen off the bus.")
        log.write(log.record("NVRM: The NVIDIA GPU 0000:18:00.0"))
        log.write(*(f"{'':15}NVRM: {line}\n" for line in later_lines))

    watch().stop()
    fall_off()
    assert clear().stderr == ""
    log.path.write_text("")  # The next record is then at the same place.
    fall_off()
    assert clear().stdout.endswith(" cleared XID_79.\n")
    log.path.write_text(f"\n{log.path.read_text()}")  # And now it is at another.
    assert all_codes(watch()) == [[], [], [], []]


@pytest.mark.parametrize("log", ["plain"], indirect=True)
def test_the_same_line_at_the_same_place_of_a_later_file_counts(stopped, watch, log, clear):
    log.raise_xid(31)
    assert "has no time" in clear().stderr
    watch().stop()
    log.path.write_text(log.line(119) * 2)
    assert all_codes(watch()) == [["XID_119"], [], [], []]


@pytest.mark.parametrize(
    "words",
    [
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
        "NVRM: GPU 0000:06:00.0: RmInitAdapter failed! (0x22:0x56:894)",
    ],
    ids=["switch", "missing GPU"],
)
@pytest.mark.parametrize("is_mistyped_at_first", [False, True])
def test_a_cleared_fault_of_the_node_stays_cleared(watch, log, clear, words, is_mistyped_at_first):
    server = watch()
    log.write(log.record(words))
    eventually(lambda: node_faults(server.fresh()))
    server.stop()
    log.write(log.record(words))
    if is_mistyped_at_first:
        clear("0000:06:00.0", log.path.with_name("absent"))
    assert " cleared " in clear("0000:06:00.0").stdout
    assert "no stored faults at 0000:06:00." in clear("0000:06:00.0").stdout
    server = watch()
    assert not node_faults(server.fresh())
    server.stop()
    log.write(log.record(words))
    assert node_faults(watch().fresh())


def test_a_fault_of_the_node_that_only_the_log_has_can_be_cleared(watch, log, clear):
    watch().stop()
    log.write(log.record("nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 30"))
    assert "cleared SXID_20034 at 0000:06:00." in clear("06:00.0").stdout
    assert not node_faults(watch().fresh())


def test_an_xid_that_is_fatal_only_for_this_server_is_cleared_too(watch, log, clear):
    watch("--fatal-xids", "31").stop()
    log.raise_xid(31)
    assert "cleared XID_31." in clear().stdout
    assert all_codes(watch("--fatal-xids", "31")) == [[], [], [], []]


def test_the_default_log_is_the_servers(machine, stopped, watch, log):
    (machine.directory / "dev").mkdir()
    (machine.directory / "dev/kmsg").symlink_to(log.path)
    run("clear-faults", 0, "--host-root", machine.directory, **machine.environment)
    assert all_codes(watch()) == [[], [], [], []]


def test_a_mistyped_log_is_named_and_can_be_given_again(stopped, watch, clear, tmp_path):
    result = clear(path=tmp_path / "absent")
    assert "cleared XID_119" in result.stdout
    assert f"{tmp_path}/absent: No such file" in result.stderr
    clear()
    assert all_codes(watch()) == [[], [], [], []]


@pytest.mark.parametrize("log", ["fifo"], indirect=True)
def test_no_line_is_taken_out_of_a_fifo(stopped, watch, log, clear):
    log.raise_xid(143, 1)
    assert "is a FIFO" in clear().stderr
    assert all_codes(watch())[1] == ["XID_143"]


def test_a_default_log_that_cannot_be_read_is_named_if_a_stopped_server_had_one(machine, stopped):
    result = run("clear-faults", 0, "--host-root", machine.directory, **machine.environment)
    assert "Cannot read /dev/kmsg" in result.stderr


def test_a_second_clearing_covers_the_lines_since_the_first(stopped, watch, log, clear):
    clear()
    log.raise_xid(119)
    clear()
    assert all_codes(watch()) == [[], [], [], []]


def test_harmless_lines_with_the_same_number_do_not_bring_the_fault_back(watch, log, clear):
    server = watch()
    log.raise_xid(149, words="NETIR Fatal")
    wait_for_codes(server, ["XID_149"])
    server.stop()
    log.write(log.line(149, words="NETIR Fatal"), log.line(149, words="NETIR Nonfatal"))
    clear()
    log.write(*(log.line(149, words="NETIR Nonfatal") for _ in range(200)))
    assert all_codes(watch()) == [[], [], [], []]


def test_a_log_that_appears_after_the_start_does_not_bring_it_back(stopped, watch, log, clear):
    clear()
    log.raise_xid(143, 1)
    elsewhere = log.path.rename(log.path.with_name("elsewhere"))
    server = watch()
    elsewhere.rename(log.path)
    wait_for_codes(server, ["XID_143"], 1)
    assert all_codes(server) == [[], ["XID_143"], [], []]


def test_a_gpu_that_is_forgotten_before_any_server_missed_it_is_not_missing(
    machine, watch, log, clear
):
    machine.reboot()
    watch().stop()
    machine.gpus.pop(1)
    machine.save()
    machine.reboot()
    log.write(log.record("NVRM: GPU 0000:19:00.0: RmInitAdapter failed! (0x22:0x56:894)"))
    assert "will not be GPU_MISSING" in clear("0000:19:00.0").stdout
    assert not node_faults(watch().fresh())
