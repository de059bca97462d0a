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
def test_faults_that_were_not_cleared_count(stopped, watch, log, clear):
    log.write(log.line(143), log.line(119, 1), log.line(119), log.line(119, 1))
    clear()
    assert all_codes(watch()) == [["XID_143"], ["XID_119"], [], []]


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
def test_a_cleared_fault_of_the_node_stays_cleared(watch, log, clear, words):
    server = watch()
    log.write(log.record(words))
    eventually(lambda: node_faults(server.fresh()))
    server.stop()
    log.write(log.record(words))
    clear("0000:06:00.0")
    server = watch()
    assert not node_faults(server.fresh())
    server.stop()
    log.write(log.record(words))
    assert node_faults(watch().fresh())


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
