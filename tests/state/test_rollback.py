"""Upgrades and rollbacks: the real version 0.2.0 and this code use one database."""

import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import codes, environment, eventually, run
from tests.health.snapshots import finding_codes, wait_for_codes, with_fatal_xid
from tests.prerequisites import lacking, program
from tests.state.databases import query

RELEASE_COMMIT = "59909b4"
SXID = "nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 48 LTSSM Fault Up"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The arguments that make `serve` or `run` use version 0.2.0."""
    source = tmp_path_factory.mktemp("release")
    command = [program("git"), "archive", RELEASE_COMMIT, "gpustat_svc", "clients/python"]
    archive = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    if archive.returncode:
        lacking(f"The repository's history does not have commit {RELEASE_COMMIT}.")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    # Python would otherwise prefer today's package in the working directory.
    script = f"""
import sys; del sys.path[0]
from gpustat_svc.cli import main
assert main.__file__.startswith({str(source)!r})
main.main()
"""
    return {
        "command": [sys.executable, "-c", script],
        "PYTHONPATH": f"{source}:{source}/clients/python",
    }


def node_codes(server):
    return sorted(condition.code for condition in server.fresh().conditions)


def events(server):
    return {(e.event_time.ToNanoseconds(), e.uuid, e.code) for e in server.client.events().events}


def state_findings(server):
    return [code for code in finding_codes(server) if code.startswith("STATE_")]


def test_the_release_uses_todays_database_and_hands_it_back_whole(
    machine, serve, release, tmp_path
):
    (log := tmp_path / "kmsg").touch()
    server = serve()
    server.sync_state()
    server.stop()
    machine.reboot()
    machine.gpus.pop()
    machine.add_process(machine.gpus[1])
    server = with_fatal_xid(machine, serve("--kernel-log", log))
    log.write_text(f"3,7,1,-;{SXID}\n")
    eventually(lambda: node_codes(server) == ["GPU_MISSING", "SXID_20034"])
    assert run("cordon", machine.gpus[1].uuid, **machine.environment).returncode == 0
    eventually(lambda: "CORDONED" in codes(server.fresh().gpus[1]))
    # The log has no line for the XID, whose event waits a while for one.
    eventually(lambda: any(code == "XID_79" for _time, _uuid, code in events(server)))
    written, token = events(server), next(server.client.watch_events()).resume_token
    assert {"XID_79", "CORDONED"} <= {code for _time, _uuid, code in written}
    assert any(not uuid for _time, uuid, _code in written)
    server.stop()
    machine.gpus[1].processes.clear()
    hours = query(machine.state_dir, "SELECT total(held_ms) / 3600000 FROM usage_rows")[0][0]
    assert hours > 0
    layout = "SELECT sql FROM sqlite_master UNION ALL SELECT id FROM database"
    before = query(machine.state_dir, layout)

    old = serve(**release)
    too_old = run("usage", "--server", f"{old.address},unix:{tmp_path}/none")
    assert too_old.returncode == 3
    assert f"{old.address} is too old for this call" in too_old.stderr
    assert [codes(gpu) for gpu in old.fresh().gpus] == [["XID_79"], ["CORDONED"], []]
    assert written <= events(old)
    machine.raise_xid(machine.gpus[2], 48)
    wait_for_codes(old, ["XID_48"], 2)
    assert run("cordon", machine.gpus[2].uuid, **release, **machine.environment).returncode == 0
    wait_for_codes(old, ["XID_48", "CORDONED"], 2)
    written = events(old)
    assert state_findings(old) == []
    assert old.stop() == 0

    server = serve()
    assert node_codes(server) == ["GPU_MISSING", "SXID_20034"]
    for gpu, stored in enumerate([{"XID_79"}, {"CORDONED"}, {"XID_48", "CORDONED"}]):
        assert stored <= set(codes(server.fresh().gpus[gpu]))
    assert written <= events(server)
    assert sum(u.held_gpu_hours for u in server.client.usage().usages) == pytest.approx(hours)
    missed = next(server.client.watch_events(resume_token=token))
    assert not missed.dropped
    assert {"XID_48", "CORDONED"} <= {event.code for event in missed.events}
    assert state_findings(server) == []
    assert query(machine.state_dir, layout) == before
    assert query(machine.state_dir, "PRAGMA integrity_check") == [("ok",)]
    assert not list(machine.state_dir.glob("*damaged*"))


def test_the_releases_file_keeps_its_tables_and_is_closed_to_readers(
    machine, serve, release, tmp_path
):
    def used_by(directory, **version):
        directory.mkdir(exist_ok=True)
        directory.chmod(0o755)
        server = serve("--state-dir", directory, **version)
        server.sync_state()
        server.stop()
        tables = set(query(directory, "SELECT sql FROM sqlite_master"))
        mode = stat.S_IMODE((directory / "state.db").stat().st_mode)
        return mode, tables, query(directory, "PRAGMA user_version")

    mode, tables, version = used_by(tmp_path / "old", **release)
    upgraded = used_by(tmp_path / "old")
    assert upgraded == used_by(tmp_path / "new")
    assert (mode, upgraded[0], upgraded[1] > tables, upgraded[2]) == (0o644, 0o600, True, version)


def test_an_upgrade_keeps_a_fault_a_cordon_and_the_lease_of_an_old_client(machine, serve, release):
    old = with_fatal_xid(machine, serve(**release))
    assert run("cordon", "1", **release, **machine.environment).returncode == 0
    wait_for_codes(old, ["CORDONED"], 1)
    variables = environment(PYTHONPATH=release["PYTHONPATH"], **machine.environment)
    arguments = ["run", "--server", old.address, "--", "cat"]
    job = subprocess.Popen([*release["command"], *arguments], env=variables, stdin=subprocess.PIPE)
    with job:
        holders = eventually(lambda: any(found := holders_on(old)) and found)
        old.stop()
        new = serve("--listen", old.address, "--lease-grace", 300)
        eventually(lambda: holders_on(new) == holders)
        assert [codes(gpu) for gpu in new.fresh().gpus] == [["XID_79"], ["CORDONED"], [], []]
    assert job.returncode == 0
    eventually(lambda: not any(holders_on(new)))


def holders_on(server):
    return [[lease.lease_holder for lease in gpu.sharing.tenants] for gpu in server.fresh().gpus]


def test_the_release_uses_a_database_with_the_cursor_of_a_cleared_fault(
    machine, serve, release, tmp_path
):
    (log := tmp_path / "kmsg").touch()
    server = serve("--kernel-log", log)
    server.fresh()
    log.write_text("4,7,1,-;NVRM: Xid (PCI:0000:18:00): 119, pid=7\n")
    wait_for_codes(server, ["XID_119"])
    server.stop()
    assert run("clear-faults", 0, "--kernel-log", log, **machine.environment).returncode == 0
    cursors = "SELECT * FROM log_cursors WHERE uuid LIKE 'XID_119 %'"
    (stored,) = query(machine.state_dir, cursors)

    old = serve("--kernel-log", log, **release)
    assert (codes(old.fresh().gpus[0]), state_findings(old)) == ([], [])
    old.stop()
    assert query(machine.state_dir, cursors) == [stored]
