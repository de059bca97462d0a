"""Which state directory a command uses, if it is given none."""

import codecs
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from gpustat_svc.agent.store import location
from tests.harness import TIMEOUT_SECONDS, environment, eventually
from tests.health.snapshots import wait_for_codes, with_fatal_xid
from tests.launcher import launch
from tests.state.databases import query

OTHER_ID = 4242


def move_the_unit():
    location.UNIT_DIRECTORY = Path(os.environ["TEST_UNIT_DIRECTORY"])


def move_the_unit_and_leave_root():
    move_the_unit()
    codecs.lookup("utf-8-sig")  # The other user may be unable to read Python's own files.
    os.setuid(OTHER_ID)


class Node:
    """A machine on which the unit and a server that is started by hand have their directories."""

    def __init__(self, machine, serve, root):
        self.directories = {"unit": root / "unit", "own": root / "home/gpustat-svc"}
        self._serve, self._root = serve, root
        self._variables = machine.environment | {
            "STATE_DIRECTORY": "",
            "XDG_STATE_HOME": str(root / "home"),
            "TEST_UNIT_DIRECTORY": str(root / "unit"),
        }

    def serve(self, name):
        given = {"STATE_DIRECTORY": str(self.directories["unit"])} if name == "unit" else {}
        server = self._serve(**self._variables | given)
        server.sync_state()
        return server

    def run(self, *arguments, patch=move_the_unit):
        """Return a command's exit status, output and error output."""
        out, err = self._root / "out", self._root / "err"
        out.unlink(missing_ok=True)
        err.unlink(missing_ok=True)
        variables = environment(**self._variables)
        process = launch(arguments, env=variables, stdout=out, stderr=err, patch=patch)
        return process.wait(TIMEOUT_SECONDS), out.read_text(), err.read_text()

    def with_cordons(self):
        used = {name: path for name, path in self.directories.items() if any(path.glob("*.db"))}
        return [name for name, path in used.items() if query(path, "SELECT * FROM cordons")]


@pytest.fixture
def node(machine, serve):
    # Other users cannot reach pytest's own temporary directories.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        Path(root).chmod(0o755)
        yield Node(machine, serve, Path(root))


@pytest.mark.parametrize(("running", "stopped"), [("unit", "own"), ("own", "unit")])
def test_commands_reach_the_running_server(machine, node, running, stopped):
    server = node.serve(running)
    node.serve(stopped).stop(signal.SIGKILL)
    with_fatal_xid(machine, server)
    for command, expected in [
        ("cordon", ["XID_79", "CORDONED"]),
        ("clear-faults", ["CORDONED"]),
        ("uncordon", []),
    ]:
        assert node.run(command, 0)[::2] == (0, "")
        wait_for_codes(server, expected)
        assert ("CORDONED" in node.run("doctor")[1]) == ("CORDONED" in expected)


@pytest.mark.parametrize("are_running", [True, False])
def test_commands_do_not_guess_between_two_directories(machine, node, are_running):
    for name in ("own", "unit"):
        server = node.serve(name)
        if not are_running:
            server.stop()
    for command in ("cordon", "uncordon", "clear-faults"):
        status, output, error = node.run(command, 0)
        assert (status, output) == (2, "")
        assert ("Servers are running" if are_running else "no running server") in error
        assert all(str(word) in error for word in (*node.directories.values(), "--state-dir"))
    assert node.with_cordons() == []
    assert node.run("cordon", 0, "--state-dir", node.directories["unit"])[::2] == (0, "")
    assert node.with_cordons() == ["unit"]


@pytest.mark.parametrize(("earlier", "later"), [("unit", "own"), ("own", "unit")])
def test_without_a_server_doctor_reads_what_was_written_last(machine, node, earlier, later):
    node.serve(earlier).stop()
    with_fatal_xid(machine, node.serve(later)).stop()
    assert "XID_79" in node.run("doctor")[1]


@pytest.mark.parametrize(("used", "empty"), [("unit", "own"), ("own", "unit")])
def test_the_only_database_is_used_with_a_notice_that_no_server_runs(node, used, empty):
    node.serve(used).stop()
    node.directories[empty].mkdir(parents=True)
    status, _output, error = node.run("cordon", 0)
    assert (status, node.with_cordons()) == (0, [used])
    assert f"No running server was found for {node.directories[used]}" in error


def test_a_server_is_found_after_its_directory_was_deleted(node):
    node.serve("own").stop()
    node.serve("unit")
    # The rename keeps the server from putting a file into it while it is being emptied.
    deleted = node.directories["unit"].rename(node.directories["unit"].with_name("deleted"))
    shutil.rmtree(deleted, ignore_errors=True)
    eventually((node.directories["unit"] / "state.db").exists)
    eventually(lambda: node.run("cordon", 0)[0] == 0)
    assert node.with_cordons() == ["unit"]


def test_a_server_is_found_without_a_write(node):
    def files():
        directory = node.directories["unit"]
        return {path: path.stat().st_mtime_ns for path in (directory, *directory.iterdir())}

    node.serve("own").stop()
    server = node.serve("unit")
    before = files()
    assert node.run("uncordon", 0)[::2] == (0, "")
    server.sync_state()
    assert files() == before
    assert [path.name for path in before] == ["unit", "state.db"]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as another user.")
def test_a_user_who_may_not_read_the_units_directory_reaches_only_their_own_server(node):
    def cordon():
        return node.run("cordon", 0, patch=move_the_unit_and_leave_root)

    node.serve("unit")
    assert f"Cannot read {node.directories['unit']}/state.db: Permission denied" in cordon()[2]
    node.directories["own"].mkdir(parents=True)
    os.chown(node.directories["own"], OTHER_ID, OTHER_ID)
    node.serve("own").stop()
    status, _output, error = cordon()
    assert (status, node.with_cordons()) == (2, [])
    assert f"may not read {node.directories['unit']}" in error
    server = node.serve("own")
    assert cordon()[::2] == (0, "")
    wait_for_codes(server, ["CORDONED"])
