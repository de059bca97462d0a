"""Who may open the database. Whoever can read it can also lock it against every writer."""

import os
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store.database import StateDatabase, StateError
from gpustat_svc.agent.store.records import Change, Cordon, Operation
from tests.harness import TIMEOUT_SECONDS, run
from tests.health.snapshots import wait_for_codes

OTHER_ID = 4242
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as another user.")


@pytest.fixture
def directory():
    """A state directory that other users can reach, unlike pytest's own temporary ones."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def during_a_write(database):
    """Keep a write unfinished, with its journal on disk."""
    has_begun, may_end = threading.Event(), threading.Event()

    def changes():
        yield Change(Operation.PUT, Cordon("GPU-a", 1, "alice", ""))
        has_begun.set()
        may_end.wait(TIMEOUT_SECONDS)

    (writer := threading.Thread(target=database.write, args=[changes()])).start()
    try:
        assert has_begun.wait(TIMEOUT_SECONDS)
        yield
    finally:
        may_end.set()
        writer.join()


@pytest.mark.parametrize(
    ("directory_mode", "file_mode"),
    [(0o700, 0o600), (0o750, 0o600), (0o755, 0o600), (0o2775, 0o660), (0o1777, 0o660)],
    ids=oct,
)
def test_a_new_file_and_its_journal_are_only_for_those_who_may_write(
    serve, directory, directory_mode, file_mode
):
    directory.chmod(directory_mode)
    server = serve("--state-dir", directory)
    server.sync_state()
    server.stop()
    assert mode_of(directory / "state.db") == file_mode
    with during_a_write(StateDatabase(directory, Clock())):
        assert mode_of(directory / "state.db-journal") == file_mode


@pytest.mark.parametrize("writer", ["server", "command"])
@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o664, 0o660)], ids=oct)
def test_the_next_write_closes_an_older_file_to_readers(machine, serve, writer, before, after):
    server = serve()
    server.sync_state()
    server.stop()
    (path := machine.state_dir / "state.db").chmod(before)
    run("doctor", **machine.environment)
    assert mode_of(path) == before
    if writer == "server":
        serve().sync_state()
    else:
        assert run("cordon", 0, **machine.environment).returncode == 0
    assert mode_of(path) == after


def test_a_journal_that_a_killed_server_left_is_closed_to_readers_too(directory):
    (database := StateDatabase(directory, Clock())).write([])
    (journal := directory / "state.db-journal").write_bytes(bytes(512))
    journal.chmod(0o644)
    with during_a_write(database):
        assert mode_of(journal) == 0o600


@needs_root
@pytest.mark.parametrize("group_may_write", [False, True])
def test_another_user_can_open_the_file_only_if_their_group_may_write(
    serve, directory, group_may_write
):
    def can_open(group):
        command = ["cat", directory / "state.db"]
        how = {"user": OTHER_ID, "group": group, "extra_groups": [], "capture_output": True}
        return subprocess.run(command, check=False, **how).returncode == 0

    os.chown(directory, 0, OTHER_ID)
    directory.chmod(0o2775 if group_may_write else 0o2755)
    server = serve("--state-dir", directory)
    server.sync_state()
    assert (can_open(OTHER_ID), can_open(OTHER_ID + 1)) == (group_may_write, False)
    assert run("cordon", 0, "--state-dir", directory).returncode == 0
    wait_for_codes(server, ["CORDONED"])


@needs_root
def test_an_error_says_whether_this_user_may_not_read_the_file(directory):
    def is_denied(work):
        os.seteuid(OTHER_ID)
        try:
            with pytest.raises(StateError) as caught:
                work()
        finally:
            os.seteuid(0)
        return caught.value.is_denied

    database = StateDatabase(directory, Clock())
    assert not is_denied(lambda: database.write([]))
    database.write([])
    assert is_denied(database.load)
    assert is_denied(lambda: database.write([]))
    database.path.chmod(0o644)
    assert not is_denied(lambda: database.write([]))
    directory.chmod(0o700)
    assert is_denied(database.load_if_changed)


def test_looking_for_changes_does_not_release_the_lock_of_a_write(directory):
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN IMMEDIATE')"
    database = StateDatabase(directory, Clock())
    with during_a_write(database):
        (watcher := threading.Thread(target=database.has_changed)).start()
        command = [sys.executable, "-c", script, database.path]
        other = subprocess.run(command, capture_output=True, text=True, check=False)
    watcher.join()
    assert "database is locked" in other.stderr
