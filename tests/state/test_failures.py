"""Nothing is lost, and nothing stops the server, whatever happens to the database or its disk."""

import asyncio
import fcntl
import os
import random
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store import event_buffer
from gpustat_svc.agent.store.event_table import EventQuery
from gpustat_svc.agent.store.records import Fault
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1.events_pb2 import Event
from tests.double.machine import GIB, Process
from tests.harness import TIMEOUT_SECONDS, eventually, refused, run
from tests.health.snapshots import (
    UNHEALTHY,
    after_readings,
    event_codes,
    health_of,
    raise_fatal_xid,
    wait_for_codes,
    with_fatal_xid,
    xids,
)
from tests.launcher import COMMAND
from tests.prerequisites import program
from tests.state import patches
from tests.state.databases import HOUR_NS, add_events, locked, query


def state_findings(server):
    findings = server.client.config().health.findings
    return {f.code: f.message for f in findings if f.code.startswith("STATE_")}


def stored_faults(machine):
    return [code for (code,) in query(machine.state_dir, "SELECT code FROM faults ORDER BY code")]


def test_sigkill_in_the_middle_of_writes_loses_nothing_that_was_reported(machine, serve):
    rng, reported, journal = random.Random(1), [], machine.state_dir / "state.db-journal"
    for code in (48, 79, 119):
        server = serve(patch=patches.write_all_the_time)
        assert state_findings(server) == {}
        machine.raise_xid(machine.gpus[0], code)
        reported.append(f"XID_{code}")
        wait_for_codes(server, reported)
        events = event_codes(server)

        def stop_during_a_write(server=server):
            for _ in range(50):
                machine.raise_xid(machine.gpus[1], rng.randrange(200, 1 << 30))
                if journal.exists():
                    server.process.send_signal(signal.SIGSTOP)
                    if journal.exists():
                        return True
                    server.process.send_signal(signal.SIGCONT)
            return False

        eventually(stop_during_a_write)
        server.stop(signal.SIGKILL)
    server = serve()
    assert health_of(server.fresh()) == (UNHEALTHY, reported)
    assert set(events) <= set(event_codes(server))
    assert state_findings(server) == {}
    assert query(machine.state_dir, "PRAGMA integrity_check") == [("ok",)]


def overwrite_events(path):
    ((page,),) = query(path.parent, "SELECT rootpage FROM sqlite_master WHERE name = 'events'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


DAMAGE = {
    "garbage": lambda path: path.write_bytes(random.Random(0).randbytes(30_000)),
    "cut short": lambda path: os.truncate(path, 6000),
    "last page lost": lambda path: os.truncate(path, path.stat().st_size - 4096),
    "emptied": lambda path: os.truncate(path, 0),
    "column renamed": lambda path: query(path.parent, "ALTER TABLE database RENAME id TO other"),
    "events overwritten": overwrite_events,
    "table dropped": lambda path: query(path.parent, "DROP TABLE cordons"),
    "invalid row": lambda path: query(path.parent, "UPDATE gpus SET gpu_index = 'x'"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_moved_aside_and_what_can_be_read_is_kept(machine, serve, kind):
    with_fatal_xid(machine, serve()).stop()
    DAMAGE[kind](path := machine.state_dir / "state.db")
    damaged = path.read_bytes()
    assert "damaged" in run("doctor", **machine.environment).stdout
    server = serve()
    assert (
        "moved to state.db.damaged-" in eventually(lambda: state_findings(server))["STATE_DAMAGED"]
    )
    assert [p.read_bytes() for p in machine.state_dir.glob("state.db.damaged-*")] == [damaged]
    assert "STATE_DAMAGED" in server.log
    machine.raise_xid(machine.gpus[1], 48)
    wait_for_codes(server, ["XID_48"], 1)
    server.stop()
    is_readable = kind not in ("garbage", "cut short", "emptied")
    assert stored_faults(machine) == ["XID_48"] + ["XID_79"] * is_readable


@pytest.mark.parametrize("mishap", [DAMAGE["garbage"], Path.unlink], ids=["damaged", "deleted"])
def test_a_running_server_restores_faults_and_cordons_to_a_new_file(machine, serve, mishap):
    server = with_fatal_xid(machine, serve(patch=patches.retry_quickly))
    run("cordon", 0, **machine.environment)
    wait_for_codes(server, ["XID_79", "CORDONED"])
    server.sync_state()
    mishap(machine.state_dir / "state.db")
    eventually(lambda: not event_codes(server))
    server.stop()
    assert health_of(serve().fresh()) == (UNHEALTHY, ["XID_79", "CORDONED"])


def test_a_newer_format_is_left_alone(machine, serve):
    serve().stop()
    add_events(machine.state_dir, [machine.gpus[0].uuid], ["new"])
    query(machine.state_dir, "PRAGMA user_version = 2")
    before = (machine.state_dir / "state.db").read_bytes()
    server = serve()
    server.fresh()
    machine.raise_xid(machine.gpus[0], 79)
    wait_for_codes(server, ["XID_79", "FAULTS_UNKNOWN"])
    assert "format version 2" in state_findings(server)["STATE_TOO_NEW"]
    assert event_codes(server, devices=0) == [(0, "UNKNOWN"), (0, "XID_79"), (0, "UNHEALTHY")]
    assert "Events may be missing" in run("events", "--server", server.address).stderr
    assert "format version 2" in refused("cordon", 0, **machine.environment)
    assert server.stop() == 0
    assert [path.read_bytes() for path in machine.state_dir.iterdir()] == [before]


@pytest.fixture
def small_disk(tmp_path):
    """A directory on a file system of 1 MiB, and the command prefix that can reach it.

    It is mounted in namespaces of the test's own, so this needs no privileges.
    """
    (directory := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && echo mounted && exec cat'
    command = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("This user may not create namespaces.")
        yield directory, ["nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials"]


@pytest.mark.parametrize(
    ("fail", "mend", "words"),
    [
        ('cat /dev/zero > "$0/filler" || true', 'rm "$0/filler"', "disk is full"),
        ('mount -o remount,bind,ro "$0"', 'mount -o remount,bind,rw "$0"', "readonly"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_no_writes_is_reported_and_caught_up_with(
    machine, serve, small_disk, fail, mend, words
):
    directory, inside = small_disk
    state, command = ("--state-dir", directory), [*inside, COMMAND]
    with_fatal_xid(machine, serve(*state, command=command)).stop()
    subprocess.run([*inside, "sh", "-c", fail, directory], check=True)
    server = serve(*state, command=command)
    assert health_of(server.fresh()) == (UNHEALTHY, ["XID_79"])
    assert words in eventually(lambda: state_findings(server))["STATE_UNAVAILABLE"]
    machine.raise_xid(machine.gpus[0], 48)
    wait_for_codes(server, ["XID_79", "XID_48"])
    events = event_codes(server)
    assert {(0, "XID_79"), (0, "XID_48")} <= set(events)
    assert words in refused("cordon", 0, *state, command=command)

    subprocess.run([*inside, "sh", "-c", mend, directory], check=True)
    eventually(lambda: not state_findings(server))
    server.stop(signal.SIGKILL)
    server = serve(*state, command=command)
    assert health_of(server.fresh()) == (UNHEALTHY, ["XID_79", "XID_48"])
    assert event_codes(server)[: len(events)] == events


@contextmanager
def hanging(path):
    """Make every open of a file block in the kernel, by holding a lease on it."""

    def take_lease():
        try:
            return not fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:  # The server has it open just now.
            return False

    with path.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # This signal is ignored, unlike SIGIO.
        eventually(take_lease)
        yield


def test_a_hanging_disk_delays_no_call_and_is_caught_up_with(machine, serve):
    server = serve(patch=patches.retry_quickly)
    server.sync_state()
    with hanging(machine.state_dir / "state.db"):
        raise_fatal_xid(machine, server)
        assert "hangs" in eventually(lambda: state_findings(server))["STATE_UNAVAILABLE"]
        with server.client.lease(GIB):
            assert event_codes(server) == [(0, "XID_79"), (0, "UNHEALTHY"), (1, "LEASE_GRANTED")]
        late = serve()
        assert len(late.fresh().gpus) == 4
        assert serve().stop() == 0
    wait_for_codes(late, ["XID_79"])
    eventually(lambda: not state_findings(server))
    assert stored_faults(machine) == ["XID_79"]


async def test_a_fault_that_changes_while_it_is_written_can_still_be_cleared(tmp_path):
    store, fault = (
        StateStore(tmp_path, "host", Clock()),
        Fault("GPU-a", 1, "XID_79", 1, "boot", 5.0),
    )
    running = asyncio.create_task(store.run())
    await store.sync(TIMEOUT_SECONDS)
    with locked(tmp_path, "IMMEDIATE"):
        store.put(fault)
        await store.sync(0.3)
        store.update(fault._replace(energy_joules=6.0), may_wait=True)
    await store.sync(TIMEOUT_SECONDS)
    query(tmp_path, "DELETE FROM faults")
    await store.sync(TIMEOUT_SECONDS)
    running.cancel()
    await asyncio.wait([running])
    assert not store.records.faults("GPU-a")
    assert query(tmp_path, "SELECT * FROM faults") == []


def test_storms_push_out_neither_faults_nor_cordons_nor_their_events(machine, serve):
    server = with_fatal_xid(machine, serve(patch=patches.limit_the_file_to_256_kib))
    run("cordon", 0, **machine.environment)
    gpu = machine.gpus[0]
    for start in range(6_000_000, 6_004_000, 100):
        gpu.processes = [Process(pid, used=1) for pid in range(start, start + 100)]
        machine.save()
        for _ in range(100):
            machine.raise_xid(gpu, 31)
        server.fresh()
        server.client.events(devices=1)
    events = server.client.events().events
    assert (machine.state_dir / "state.db").stat().st_size <= 256 << 10
    assert {"XID_79", "XID_31", "CORDONED"} <= {event.code for event in events}
    ended = [event.processes[0].pid for event in events if event.code == "PROCESS_ENDED"]
    # Each trim takes an eighth of them, so the count depends on when the last one happened.
    assert 200 < len(ended) < 3000
    assert ended == list(range(6_003_900 - len(ended), 6_003_900))
    assert xids(server.fresh())[-1] == 31
    server.stop(signal.SIGKILL)
    assert health_of(serve().fresh()) == (UNHEALTHY, ["XID_79", "CORDONED"])


async def test_events_in_memory_are_limited_by_the_same_rule(monkeypatch):
    monkeypatch.setattr(event_buffer, "MAX_BUFFER_BYTES", 64 << 10)
    store = StateStore(None, "host", Clock())
    for number, code in enumerate(["XID_79"] + ["XID_31"] * 2000):
        store.add_event(Event(uuid="GPU-a", code=code, message=f"{number:100}"))
    page, _findings = await store.read_events(EventQuery(["GPU-a"], 0, 5000, lambda event: event))
    first, *_between, last = page.events.values()
    assert (first.code, int(last.message)) == ("XID_79", 2000)
    assert len(page.events) < 500


def test_events_expire_after_thirty_days(machine, serve):
    for days in (31, 29):
        uuids = [machine.gpus[0].uuid]
        add_events(machine.state_dir, uuids, ["x"], days * 24 * HOUR_NS, code=str(days))
    assert [event.code for event in serve().client.events().events] == ["29"]


def test_a_database_of_format_version_1_opens_whole(machine, serve):
    """The sample was written by a server on the double. It must never be changed."""
    machine.state_dir.mkdir()
    shutil.copy(Path(__file__).with_name("format-1.db"), machine.state_dir / "state.db")
    assert query(machine.state_dir, "PRAGMA user_version") == [(1,)]
    (boot_id := machine.directory / "proc/sys/kernel/random/boot_id").parent.mkdir(parents=True)
    boot_id.write_text("sample-boot")
    machine.gpus[2].nvlinks = (1,) * 17 + (0,)
    (log := machine.directory / "kmsg").write_text("4,7,1,-;NVRM: Xid (PCI:0000:1b:00): 119, x\n")
    server = serve("--kernel-log", log, NODE_NAME="node1", patch=patches.go_back_to_the_samples_day)
    conditions = [[c.message for c in gpu.health.conditions] for gpu in server.fresh().gpus]
    assert conditions == [
        ["The driver reported XID 79: the GPU fell off the bus."],
        ["Cordoned by alice: fan rattles."],
        ["Some of the 18 NVLinks that were up have gone down."],
        [],
    ]
    events = server.client.events().events
    assert " ".join(event.code for event in events).startswith(
        "DRIVER_NOT_LOADED DRIVER_RECOVERED XID_79 UNHEALTHY PROCESS_ENDED DEGRADED LEASE_GRANTED "
        "LEASE_RELEASED XID_119 UNHEALTHY FAULTS_CLEARED HEALTHY CORDONED UNHEALTHY"
    )
    assert [(p.name, p.used_bytes) for p in events[2].processes] == [("train", GIB)]
    assert state_findings(server) == {}

    after_readings(server)  # One of these confirms the stored counter, however slow the disk was.
    machine.gpus[0].millijoules -= 1
    machine.save()
    assert not after_readings(server).gpus[0].health.conditions
