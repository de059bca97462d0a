"""What holders do with their leases: overruns, intruders, idleness, and whose a lease is."""

import os
import pwd

import pytest

from gpustat_svc._base import identity
from tests.capacity.holders import Holders, grant_of
from tests.capacity.patches import look_up_slowly, wait_for_slow_lookups
from tests.double.machine import BOOT_TIME, FIRST_PID, GIB, Gpu, Process, memory
from tests.harness import eventually

JOB = "0::/system.slice/slurmstepd.scope/job_{}/step_0"


@pytest.fixture
def machine(machine):
    del machine.gpus[1:]
    (machine.directory / "etc").mkdir()
    (machine.directory / "etc/passwd").write_text("ada:x:1000:1::/:\nbob:x:1001:1::/:\n")
    machine.gpus[0].utilization = (0, 0)
    return machine


@pytest.fixture
def server(serve):
    return serve(patch=wait_for_slow_lookups)


@pytest.fixture
def holders(server):
    with Holders(server.address) as holders:
        yield holders


def shell(machine, uid=1000, **details):
    """Return a reference to a new process that is on no GPU."""
    return identity.process_ref(machine.add_process(Gpu(""), "sh", uid, **details))


def start(machine, gib, parent=None, **details):
    pid = machine.add_process(machine.gpus[0], used=gib * GIB, **details)
    if parent:
        stat = machine.directory / f"proc/{pid}/stat"
        stat.write_text(stat.read_text().replace(" S 0 ", f" S {parent.pid} "))
    update(machine)
    return pid


def update(machine):
    machine.gpus[0].memory = memory(used=sum(p.used for p in machine.gpus[0].processes))
    machine.save()


def warnings_of(call):
    return [(warning.code, warning.message) for warning in next(call).granted.warnings]


def breaches(server):
    server.fresh()
    events = server.client.events().events
    return [event for event in events if event.code in ("LEASE_OVERRUN", "LEASE_INTRUDED")]


def tenants(server):
    return [tenant for tenant in server.fresh().gpus[0].sharing.tenants if tenant.lease_holder]


def test_an_overrun_reaches_its_holder_and_the_neighbours_and_is_one_event(
    machine, server, holders
):
    bob = shell(machine, 1001)
    calls = holders.granted(20 * GIB, holder="bob", process=bob), holders.granted(40 * GIB)
    pid = start(machine, 20, bob, uid=1001)
    assert not breaches(server)
    for gib in (21, 52):
        machine.gpus[0].processes[0].used = gib * GIB
        update(machine)
        words = f"bob has leased 20,480 MiB and used {1024 * gib:,} MiB on GPU 0."
        assert [warnings_of(call) for call in calls] == [[("LEASE_OVERRUN", words)]] * 2
    (event,) = breaches(server)
    assert (event.index, [(p.pid, p.user) for p in event.processes]) == (0, [(pid, "bob")])
    machine.gpus[0].processes.clear()
    update(machine)
    assert [warnings_of(call) for call in calls] == [[], []]


def test_only_a_known_stranger_is_an_intruder(machine, server, holders):
    ada = shell(machine, cgroup=JOB.format(7))
    call = holders.granted(holder="ada", process=ada)
    orphan = start(machine, 1, ada)
    start(machine, 1, cgroup=JOB.format(7))
    start(machine, 1, cgroup=f"0::/gpustat{ada.pid}.slice/docker-1.scope", uid=0)
    start(machine, 1, name="nvidia-cuda-mps")
    start(machine, 1, name="Xorg", lists=("Graphics",))
    machine.gpus[0].processes.append(Process(FIRST_PID - 1))  # /proc does not have it.
    update(machine)
    assert not breaches(server)

    stat = machine.directory / f"proc/{orphan}/stat"
    stat.write_text(stat.read_text().replace(f" S {ada.pid} ", " S 0 "))
    pid = start(machine, 1, uid=1001)
    words = f"GPU 0 is leased whole by ada, but used by python3 (PID {pid}, user bob)."
    assert warnings_of(call) == [("LEASE_INTRUDED", words)]
    assert [p.pid for p in server.fresh().gpus[0].processes if p.intruder] == [pid]
    assert [[p.pid for p in event.processes] for event in breaches(server)] == [[pid]]


def test_a_busy_browser_is_no_intruder_but_a_simulator_or_a_renderer_is(machine, server, holders):
    start(machine, 1, name="Xorg", lists=("Graphics",))
    holders.granted(process=shell(machine))
    start(machine, 1, name="firefox", lists=("Graphics",), sm_percent=25)
    intruders = [
        start(machine, 1, name="python3", lists=("Graphics",)),
        start(machine, 1, name="blender", lists=("Graphics", "Compute"), sm_percent=90),
        start(machine, 9, name="game", lists=("Graphics",)),
    ]
    firefox, *others = eventually(
        lambda: (p := server.fresh().gpus[0].processes)[1].sm_percent and p[1:]
    )
    assert (firefox.name, firefox.intruder) == ("firefox", False)
    assert [process.pid for process in others if process.intruder] == intruders


def test_a_lease_without_a_known_owner_has_no_intruders(machine, server, holders):
    holders.granted()
    start(machine, 1, sm_percent=90)
    assert not breaches(server)
    (lease,) = tenants(server)
    assert not lease.HasField("user")
    assert not lease.HasField("idle_since_time")


def test_a_new_owner_takes_over_the_jobs_of_the_old_one(machine, server, holders):
    old, new = shell(machine), shell(machine, 1001)
    call = holders.granted(process=old)
    start(machine, 1, old)
    holders.granted(reclaim=call.lease, process=new)
    eventually(lambda: tenants(server)[0].user == "bob")
    assert not breaches(server)


@pytest.mark.parametrize("is_younger", [True, False])
def test_a_container_counts_within_the_lease_of_the_process_that_launched_it(
    machine, server, holders, is_younger
):
    ada = shell(machine, started=BOOT_TIME + 10)
    holders.granted(20 * GIB, process=ada)
    started = BOOT_TIME + (20 if is_younger else 0)
    start(machine, 15, cgroup=f"0::/gpustat{ada.pid}.slice/docker-1.scope", started=started)
    available = server.fresh().gpus[0].sharing.available_bytes
    assert available // GIB == (59 if is_younger else 44)


@pytest.mark.parametrize("size", [None, 20 * GIB])
def test_a_lease_is_its_users_and_idle_until_its_job_computes(machine, server, holders, size):
    holders.granted(size, process=(ada := shell(machine)))
    (lease,) = tenants(server)
    assert (lease.user, lease.idle_since_time.seconds) == ("ada", lease.start_time.seconds)
    start(machine, 1, uid=1001, sm_percent=50)
    assert tenants(server)[0].HasField("idle_since_time") == bool(size)
    start(machine, 1, ada, sm_percent=50)
    assert not tenants(server)[0].HasField("idle_since_time")
    busy_at = server.fresh().sample_time.seconds
    machine.gpus[0].processes.clear()
    update(machine)
    assert tenants(server)[0].idle_since_time.seconds >= busy_at


def test_a_lease_for_a_slurm_job_gets_the_user_of_its_processes(machine, server, holders):
    holders.granted(GIB, workload={"slurm_job_id": "7"})
    assert not tenants(server)[0].HasField("user")
    start(machine, 1, uid=1001, cgroup=JOB.format(7))
    assert tenants(server)[0].user == "bob"


def test_a_lease_on_the_simulated_node_has_a_user(simulated):
    with simulated.client.lease(GIB, devices=4):
        (lease,) = simulated.fresh().gpus[4].sharing.tenants
        assert lease.HasField("idle_since_time")
        assert eventually(lambda: simulated.fresh().gpus[4].sharing.tenants[0].user) == (
            pwd.getpwuid(os.getuid()).pw_name
        )


def test_a_reclaim_without_a_grace_period_waits_for_slow_lookups(machine, serve):
    start(machine, 70, ada := shell(machine))
    lease = {"id": "earlier", "uuids": [machine.gpus[0].uuid]}
    with Holders(serve(patch=look_up_slowly).address) as holders:
        assert grant_of(holders.call(70 * GIB, reclaim=lease, process=ada)).attributed
        stranger = {**lease, "id": "other"}
        assert (
            holders.refused(70 * GIB, reclaim=stranger, process=shell(machine))[1] == "LEASE_LOST"
        )
