"""What outlasts a server, and the commands that change it."""

import signal
import stat

import pytest

from gpustat_client import GpuStatsError
from gpustat_svc.agent.store import location
from tests.double.machine import GIB, Error, Machine, Mig, uuid_of
from tests.harness import eventually, refused, run
from tests.health.snapshots import (
    DEGRADED,
    HEALTHY,
    UNHEALTHY,
    after_readings,
    event_codes,
    health_of,
    raise_fatal_xid,
    wait_for_codes,
    with_fatal_xid,
    xids,
)
from tests.state import patches


@pytest.fixture
def command(machine):
    """Runs a command with the machine's state directory but no driver, and returns its output."""

    def succeed(*arguments, **variables):
        result = run(*arguments, "--state-dir", machine.state_dir, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return succeed


def test_a_fatal_xid_outlasts_sigkill_and_keeps_work_off_the_gpu(machine, serve):
    server = serve(patch=patches.wait_for_a_slow_disk)
    raise_fatal_xid(machine, server)  # A fault that has been reported must already be on disk.
    before = server.client.snapshot().gpus[0].health
    server.stop(signal.SIGKILL)
    server = serve()
    assert server.client.snapshot().gpus[0].health == before
    assert not server.client.find_fit(devices=0).fits
    assert run("doctor", "--host-root", machine.directory, **machine.environment).returncode == 1


@pytest.mark.parametrize("evidence", ["reboot", "energy", "recovery action"])
def test_a_reset_while_the_server_was_away_clears_the_fault_for_good(machine, serve, evidence):
    gpu = machine.gpus[0]
    server = with_fatal_xid(machine, serve())
    gpu.millijoules *= 2
    gpu.recovery_action = int(evidence == "recovery action")
    machine.save()
    server.fresh()
    server.stop()
    gpu.recovery_action = 0
    if evidence == "reboot":
        machine.reboot()
    elif evidence == "energy":
        gpu.millijoules -= 1000  # This is still above what the counter was at the fault.
    server = serve()
    assert health_of(after_readings(server)) == (HEALTHY, [])
    assert (0, "FAULTS_CLEARED") in event_codes(server)
    server.stop()
    gpu.millijoules *= 2
    assert health_of(serve().fresh()) == (HEALTHY, [])


def test_a_fault_follows_its_gpu_to_another_index(machine, serve):
    with_fatal_xid(machine, serve()).stop()
    machine.gpus.reverse()
    assert [gpu.health.state for gpu in serve().fresh().gpus] == [HEALTHY] * 3 + [UNHEALTHY]


def test_a_link_that_went_down_is_remembered_until_it_is_up_or_cleared(machine, serve, command):
    for gpu in machine.gpus:
        gpu.fabric = Error.NOT_SUPPORTED
    server = serve()
    server.fresh()
    machine.gpus[0].nvlinks = machine.gpus[1].nvlinks = (1,) * 16 + (0, 0)
    machine.save()
    server.fresh()
    server.stop()
    machine.gpus[0].nvlinks = (1,) * 17 + (0,)
    server = serve()
    assert health_of(server.fresh()) == (DEGRADED, ["NVLINK_DOWN"])
    machine.gpus[0].nvlinks = (1,) * 18
    machine.save()
    command("clear-faults", 1)
    eventually(lambda: server.fresh().summary.healthy_count == 4)


def test_clear_faults_reaches_a_running_server_and_a_new_xid_counts_again(machine, serve, command):
    server = with_fatal_xid(machine, serve("--interval", "1h"))
    gpu = machine.gpus[0]
    assert command("clear-faults", "0,1", SUDO_USER="alice").splitlines() == [
        f"GPU 0 ({gpu.uuid}): alice cleared XID_79.",
        f"GPU 1 ({machine.gpus[1].uuid}): It has no stored faults.",
    ]
    wait_for_codes(server, [])
    with_fatal_xid(machine, server)
    assert xids(server.fresh()) == [79, 79]


def test_a_checkpoint_does_not_bring_back_a_cleared_fault(machine, serve, command):
    server = with_fatal_xid(machine, serve("--interval", "1h"))
    machine.gpus[0].millijoules += 1000
    machine.save()
    server.fresh()
    server.process.send_signal(signal.SIGSTOP)
    command("clear-faults", 0)
    server.process.send_signal(signal.SIGTERM)
    server.stop(signal.SIGCONT)
    assert health_of(serve().fresh()) == (HEALTHY, [])


def test_a_cordon_keeps_new_work_off_a_gpu_and_outlasts_a_reboot(machine, serve, command):
    server = serve("--interval", "1h")
    server.sync_state()
    with server.client.lease(GIB, devices=0) as lease:
        command("cordon", 0, "--reason", "fan rattles\x1b[2J", SUDO_USER="alice")
        wait_for_codes(server, ["CORDONED"])
        (condition,) = eventually(lambda: lease.faults)
        assert lease.held
    assert condition.message == "Cordoned by alice: fan rattles\x1b[2J."
    assert "\x1b" not in server.log + run("events", "--server", server.address).stdout
    assert server.client.find_fit(GIB, devices=0).verdicts[0].code == "UNHEALTHY"
    with pytest.raises(GpuStatsError, match="CORDONED"):
        server.client.lease(GIB, devices=0, wait=False).__enter__()
    doctor = run("doctor", "--host-root", machine.directory, **machine.environment)
    assert (doctor.returncode, "warning CORDONED" in doctor.stdout) == (0, True)

    server.stop(signal.SIGKILL)
    machine.reboot()
    command("clear-faults", 0)
    server = serve("--interval", "1h")
    assert health_of(server.fresh()) == (UNHEALTHY, ["CORDONED"])
    with server.client.lease(GIB, devices=0, wait=True, on_wait=lambda _: command("uncordon", 0)):
        assert health_of(server.fresh()) == (HEALTHY, [])
    assert "It is not cordoned." in command("uncordon", 0)


def test_a_gpu_is_named_as_show_names_it_even_when_it_is_lost(machine, serve, command):
    server = serve()
    server.sync_state()
    first, *others = machine.gpus
    del machine.gpus[0]
    machine.save()
    server.fresh()
    output = command("cordon", 0, others[0].uuid[:7].upper(), "1a:00.0", 1, **machine.environment)
    assert [line.split()[2] for line in output.splitlines()] == [
        f"({gpu.uuid}):" for gpu in (first, *others[:2])
    ]


def test_a_gpu_can_be_cordoned_before_any_server_has_run(machine, serve):
    machine.save()
    assert "No server has used" in run("cordon", 2, **machine.environment).stderr
    assert health_of(serve().fresh(), 2) == (UNHEALTHY, ["CORDONED"])


def test_bad_input_gets_one_line_and_changes_nothing(machine, serve, tmp_path):
    machine.gpus[1].enable_mig({0: Mig(uuid_of(0, "MIG"))})
    server = serve()
    server.sync_state()
    (tmp_path / "file").touch()
    for arguments, words in [
        (["0", "9"], "'9' is not the index, UUID or PCI bus ID of a GPU here (known: 0, 1, 2, 3)"),
        (["GPU-a"], "could mean"),
        ([uuid_of(0, "MIG")], "is a MIG device"),
        ([""], "names no device"),
        ([], "Missing argument"),
        (["0", "--reason", "x" * 501], "the limit is 500"),
        (["0", "--state-dir", tmp_path / "file"], "Not a directory"),
    ]:
        assert words in refused("cordon", *arguments, **machine.environment)
    assert "Give the --state-dir" in refused("cordon", 0)
    assert "either" in refused("serve", "--no-state", "--state-dir", tmp_path)
    assert event_codes(server) == []


def test_an_index_that_two_servers_use_for_different_gpus_is_refused(machine, serve, tmp_path):
    serve().sync_state()
    container = Machine(tmp_path / "container", 0)
    container.gpus = machine.gpus[3:]
    container.save()
    serve(**container.environment | {"STATE_DIRECTORY": str(machine.state_dir)}).sync_state()
    assert "Give the whole UUID" in refused("cordon", 0, "--state-dir", machine.state_dir)


def test_where_the_state_is_kept(machine, serve, tmp_path):
    def state_dir(*arguments, **variables):
        return serve(*arguments, **variables).client.config().health.state_dir

    assert state_dir(STATE_DIRECTORY=f"{tmp_path}/a:{tmp_path}/b") == f"{tmp_path}/a"
    assert state_dir(STATE_DIRECTORY="", XDG_STATE_HOME=str(tmp_path)) == f"{tmp_path}/gpustat-svc"
    in_home = state_dir(STATE_DIRECTORY="", XDG_STATE_HOME="relative", HOME=str(tmp_path))
    assert in_home == f"{tmp_path}/.local/state/gpustat-svc"
    assert stat.S_IMODE((tmp_path / "a/state.db").stat().st_mode) == 0o600
    assert state_dir("--simulate") == ""
    assert state_dir("--simulate", "--state-dir", odd := tmp_path / "odd ?#%20") == str(odd)
    assert (odd / "state.db").stat().st_size
    assert not machine.state_dir.exists()


def test_without_a_database_a_fault_lasts_until_the_restart(machine, serve):
    server = with_fatal_xid(machine, serve("--no-state"))
    assert event_codes(server) == [(0, "XID_79"), (0, "UNHEALTHY")]
    server.stop()
    assert health_of(serve("--no-state").fresh()) == (HEALTHY, [])
    assert not machine.state_dir.exists()


def test_two_servers_share_a_directory(machine, serve, command):
    wide, narrow = serve(), serve(CUDA_VISIBLE_DEVICES="0")
    lenient = serve("--fatal-xids", "none")
    machine.add_process(machine.gpus[0])
    machine.save()
    for server in (wide, narrow, lenient):
        server.fresh()
    machine.raise_xid(machine.gpus[1], 48)
    with_fatal_xid(machine, wide)
    machine.gpus[0].processes.clear()
    machine.save()
    eventually(lambda: health_of(lenient.fresh()) == (DEGRADED, ["XID_79"]))
    lenient.stop()
    command("cordon", 0)
    for server in (wide, narrow):
        server.fresh()
        wait_for_codes(server, ["XID_79", "CORDONED"])
    narrow.sync_state()
    events = event_codes(wide)
    for once in ((0, "XID_79"), (1, "XID_48"), (0, "PROCESS_ENDED"), (0, "CORDONED")):
        assert events.count(once) == 1
    assert event_codes(narrow) == [event for event in events if event[0] == 0]


def test_an_old_energy_reading_does_not_clear_the_fault_that_another_server_stored(machine, serve):
    stale = serve("--interval", "1h", "--disable-sampler", "events")
    stale.fresh()
    machine.gpus[0].millijoules += 5000
    with_fatal_xid(machine, serve()).stop()
    stale.sync_state()
    for _ in range(3):  # These readings repeat the lower counter of the first.
        stale.fresh(fields="utilization")
    stale.sync_state()
    assert health_of(stale.fresh()) == (UNHEALTHY, ["XID_79"])


def test_a_driver_that_is_down_at_the_start_loses_no_fault(machine, serve):
    with_fatal_xid(machine, serve()).stop()
    with machine.broken(Error.DRIVER_NOT_LOADED):
        server = serve()
        assert (0, "XID_79") in event_codes(server, devices=0)
        hiding = serve(CUDA_VISIBLE_DEVICES="1").client.events()
        assert {event.code for event in hiding.events} == {"DRIVER_NOT_LOADED"}
        assert [finding.code for finding in hiding.findings] == ["DRIVER_NOT_LOADED"]
    assert health_of(eventually(server.fresh)) == (UNHEALTHY, ["XID_79"])


def test_a_gpu_that_fell_off_the_bus_is_still_reported_when_the_driver_omits_it(machine, serve):
    server = with_fatal_xid(machine, serve())
    machine.raise_xid(machine.gpus[3], 48)
    wait_for_codes(server, ["XID_48"], 3)
    server.stop()
    lost, *machine.gpus, _in_another_container = machine.gpus
    server = serve()
    assert event_codes(server) == [(0, "XID_79"), (0, "UNHEALTHY"), (0, "GPU_MISSING")]
    findings = [(f.code, f.subject) for f in server.client.config().health.findings]
    assert findings == [("GPU_MISSING", "node"), ("GPU_LOST", lost.uuid)]


def test_a_server_that_may_not_open_a_gpu_does_not_list_its_events(machine, serve):
    with_fatal_xid(machine, serve()).stop()
    machine.break_calls(Error.NO_PERMISSION, machine.gpus[0])
    assert event_codes(serve()) == []


def test_commands_find_the_units_directory_if_the_user_has_none(monkeypatch, tmp_path):
    monkeypatch.setattr(location, "UNIT_DIRECTORY", unit := tmp_path / "unit")
    own, variables = tmp_path / "gpustat-svc", {"XDG_STATE_HOME": str(tmp_path)}
    assert location.servers_directory(variables) == own
    unit.mkdir()
    assert location.servers_directory(variables) == unit
    own.mkdir()
    assert location.servers_directory(variables) == own
