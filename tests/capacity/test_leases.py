"""Leases through real calls: grants, the queue, owners and restarts."""

import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gpustat_svc._base import identity
from gpustat_svc.agent.leases import listing
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.snapshot_pb2 import Tenant
from tests.capacity import patches
from tests.capacity.holders import Holders, ending_of, grant_of
from tests.double.machine import FIRST_PID, GIB, MIB, Error, Process, memory, numbered_gpu, uuid_of
from tests.harness import HTTP, channel_to, eventually, fetch, run
from tests.sharing.pods import UID, run_pod

NO_ROOM = ("RESOURCE_EXHAUSTED", "NO_ROOM")
NEVER = ("FAILED_PRECONDITION", "NEVER_FITS")
LOST = ("ABORTED", "LEASE_LOST")
ON_0, ON_1 = ({"devices": [index]} for index in "01")


@pytest.fixture
def start(machine, serve):
    """Starts a server whose GPUs have 32 GiB each, and returns it with its `Holders`."""
    with ExitStack() as stack:

        def start(gpu_count=1, *arguments, **variables):
            del machine.gpus[gpu_count:]
            server = serve(*arguments, **variables)
            return server, stack.enter_context(Holders(server.address))

        for gpu in machine.gpus:
            gpu.memory = memory(32 * GIB, 0)
        yield start


def leases(server, index=0):
    """Return the leased and used GiB of each lease on a GPU, and the GiB that are available."""
    sharing = server.fresh().gpus[index].sharing
    held = [(t.leased_bytes / GIB, t.used_bytes / GIB) for t in sharing.tenants if t.lease_holder]
    return held, sharing.available_bytes / GIB


def reasons(waiting):
    return [verdict.code for verdict in waiting.verdicts]


@pytest.mark.parametrize(("gpu_count", "replica_count"), [(1, 100), (2, 100), (1, 0)])
def test_four_leases_fit_on_each_gpu_and_the_next_waits_until_a_holder_dies(
    machine, start, kubelet, gpu_count, replica_count
):
    for gpu in machine.gpus:
        gpu.memory = memory(32_607 * MIB, 520 * MIB)
    kubelet.advertise(machine.gpus[:gpu_count], replica_count)
    server, holders = start(gpu_count, "--kubelet-socket", kubelet.path)
    assert server.fresh().gpus[0].sharing.replica_count == replica_count
    processes = [holders.spawn(8000 * MIB) for _ in range(4 * gpu_count + 1)]
    lines = [process.stdout.readline().strip() for process in processes]
    assert sorted(lines) == ["1", *["granted"] * 4 * gpu_count]
    assert [len(gpu.sharing.tenants) for gpu in server.fresh().gpus] == [4] * gpu_count
    processes[lines.index("granted")].kill()
    assert "granted\n" in processes[lines.index("1")].stdout


def test_23_of_24_simultaneous_demands_fit(machine, start):
    machine.gpus[0].memory = memory(46_068 * MIB, 0)
    server, holders = start()
    for call in [holders.call(2000 * MIB) for _ in range(24)]:
        next(
            call
        )  # On a busy machine, a reading can be late, and a caller is then queued at first.
    eventually(lambda: server.fresh().waiter_count <= 1)
    snapshot = server.fresh()
    assert (len(snapshot.gpus[0].sharing.tenants), snapshot.waiter_count) == (23, 1)


def test_waiters_are_served_in_order_and_shown(start):
    server, holders = start()
    holder = holders.granted(20 * GIB, holder="first")
    large = holders.waiting(30 * GIB, holder="large\x1b[2J")
    small = holders.waiting(GIB, holder="small")
    last = holders.waiting(GIB)
    assert [call.waiting.position for call in (large, small, last)] == [1, 2, 3]
    assert (reasons(large.waiting), reasons(small.waiting)) == (["BUSY"], ["QUEUED"])
    assert holders.refused(GIB, wait=False) == NO_ROOM
    assert reasons(server.client.find_fit(GIB)) == ["QUEUED"]
    snapshot = server.fresh()
    assert [w.holder for w in snapshot.waiters] == ["large\x1b[2J", "small", "anonymous"]
    assert holder.lease.id not in str(snapshot)
    shown = run("show", "--server", server.address).stdout
    assert "30,720 MiB" in shown
    assert r"large\x1b[2J" in shown
    small.cancel()
    assert next(last).waiting.position == 2
    holder.cancel()
    assert grant_of(large).uuids == grant_of(last).uuids == [uuid_of(0)]
    assert leases(server) == ([(30, 0), (1, 0)], 1)


def test_a_waiter_holds_back_only_what_it_could_use(machine, start):
    machine.gpus[2].memory = memory(8 * GIB, 0)
    server, holders = start(3)
    holders.granted(20 * GIB, filter=ON_0)
    holders.waiting(30 * GIB, filter={"devices": ["0", "2"]})
    assert reasons(server.client.find_fit(GIB)) == ["QUEUED", "", ""]
    holders.waiting(16 * GIB, gpu_count=2)
    assert reasons(server.client.find_fit(GIB)) == ["QUEUED", "QUEUED", ""]
    assert holders.granted(GIB).lease.uuids == [uuid_of(2)]


def test_a_demand_that_can_never_fit_fails_at_once(machine, start):
    server, holders = start(2)
    server.fresh()
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    assert holders.refused(33 * GIB) == holders.refused(500 * GIB, wait=False) == NEVER
    assert holders.refused(GIB, gpu_count=3) == holders.refused(gpu_count=3) == NEVER
    assert holders.refused(GIB, filter={"min_free_bytes": 33 * GIB}) == NEVER
    assert holders.refused(GIB, filter={"devices": ["5"]}) == ("NOT_FOUND", "DEVICE_NOT_FOUND")
    both = holders.waiting(GIB, gpu_count=2)  # It needs a repair, so it holds nothing back.
    assert holders.granted(GIB, wait=False).lease.uuids == [uuid_of(0)]
    machine.repair()
    assert len(grant_of(both).uuids) == 2


def test_a_demand_that_needs_an_unsupported_reading_fails_at_once(machine, start):
    gpu = machine.gpus[0]
    gpu.memory, gpu.memory_v2 = memory(15_360 * MIB, 450 * MIB), Error.NOT_SUPPORTED
    server, holders = start()
    assert holders.refused(15_000 * MIB) == NEVER  # Though this driver hides its reserve.
    gpu.utilization = Error.NOT_SUPPORTED
    machine.break_calls(Error.NOT_SUPPORTED, gpu, "ComputeProcesses")
    assert holders.refused(GIB, filter={"max_utilization_percent": 100}) == NEVER
    assert holders.refused() == holders.refused(15_000 * MIB) == NEVER
    assert server.client.find_fit(GIB).fits


def test_a_waiter_survives_a_failed_memory_read_and_holds_no_idle_gpu_back(machine, start):
    gpu = machine.gpus[0]
    gpu.memory = Error.UNKNOWN
    server, holders = start()
    waiter = holders.waiting(32 * GIB)
    gpu.memory = memory(32 * GIB, 0, GIB)
    machine.add_process(gpu, "Xorg", used=GIB, lists=("Graphics",))
    machine.save()
    assert server.client.find_fit(GIB).fits
    use(machine)
    assert grant_of(waiter)


def test_memory_allocated_during_a_reading_does_not_hide_an_unlisted_process(machine, start):
    machine.count_calls()
    server, holders = start(1, "--interval", "1h", GPUSTAT_HOST_ROOT="/")
    gpu = machine.gpus[0]
    holders.granted(12 * GIB, process=identity.process_ref(os.getpid()))
    gpu.memory = memory(32 * GIB, 0, 16 * GIB)  # As it was before the holder took its share.
    gpu.processes = [Process(os.getpid(), 12 * GIB), Process(1, 16 * GIB)]
    machine.save()
    eventually(lambda: leases(server) == ([(12, 12)], 4))

    # From here on the other process is unlisted, so only a second read of the memory shows it.
    def take(gib):
        gpu.processes = [Process(os.getpid(), gib * GIB)]
        gpu.memory = memory(32 * GIB, 0, (16 + gib) * GIB)
        machine.save()

    take(0)
    machine.take_calls()
    with ThreadPoolExecutor() as pool:
        with machine.broken("hang", gpu, "MigMode"):  # This comes between the memory and the list.
            reading = pool.submit(server.fresh)
            eventually(lambda: machine.take_calls()["MigMode"])
            take(12)
        read = reading.result().gpus[0]
    assert (read.memory.used_bytes, read.sharing.available_bytes) == (28 * GIB, 4 * GIB)


def test_a_pod_can_lease_the_whole_gpu_that_the_kubelet_gave_it(machine, start, kubelet):
    kubelet.place("ml/train", uuid_of(0))
    run_pod(machine, machine.gpus[3], "train", UID, GIB)  # For its entries in /proc and the logs.
    (machine.directory / f"proc/{FIRST_PID}/stat").write_text("1 (a) b) S 0" + " 7" * 30)
    server, holders = start(1, "--kubelet-socket", kubelet.path)
    assert "the pod ml/train" in server.client.find_fit().verdicts[0].message
    for owner in ({"workload": {"pod_uid": UID}}, {"process": identity.process_ref(FIRST_PID)}):
        call = holders.granted(**owner)
        assert server.fresh().gpus[0].sharing.tenants[1].workload.pod_name == "train"
        call.cancel()


def test_whole_and_exclusive_leases_leave_nothing(machine, start):
    machine.gpus[1].compute_mode = 3
    server, holders = start(2)
    whole = holders.granted(filter=ON_0)
    holders.granted(GIB, filter=ON_1)
    assert reasons(server.client.find_fit(1)) == ["BUSY", "BUSY"]
    assert [gpu.sharing.tenants[0].whole_device for gpu in server.fresh().gpus] == [True, True]
    whole.cancel()
    eventually(lambda: server.client.find_fit().fits)


def test_freed_memory_goes_to_a_waiter_whatever_the_poll_interval(machine, start):
    machine.gpus[0].memory = memory(32 * GIB, 0, 30 * GIB)
    _server, holders = start(1, "--interval", "1h")
    waiter = holders.waiting(8 * GIB)
    machine.gpus[0].memory = memory(32 * GIB, 0)
    machine.save()
    assert grant_of(waiter)


def use(machine, **gib_by_pid):
    gpu = machine.gpus[0]
    gpu.processes = [Process(int(pid[1:]), gib * GIB) for pid, gib in gib_by_pid.items()]
    gpu.memory = memory(32 * GIB, 0, sum(gib_by_pid.values()) * GIB)
    machine.save()


def test_use_counts_within_the_leases_of_the_nearest_owner(machine, start):
    server, holders = start(GPUSTAT_HOST_ROOT="/")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        me, key = identity.process_ref(os.getpid()), f"p{child.pid}"
        assert holders.granted(4 * GIB, process=me).lease.attributed
        holders.granted(6 * GIB, process=me)
        use(machine, **{key: 5})
        eventually(lambda: leases(server) == ([(4, 4), (6, 1)], 22))
        use(machine, **{key: 13})  # More than was leased: it is charged what it uses.
        assert leases(server) == ([(4, 4), (6, 9)], 19)
        holders.granted(20 * GIB, process=identity.process_ref(child.pid))
        assert leases(server) == ([(4, 0), (6, 0), (20, 13)], 2)


@pytest.mark.parametrize("wrong", [{"boot_id": "other"}, {"pid_namespace": 1}, {"pid": 1 << 30}])
def test_the_use_of_an_unverified_owner_counts_on_top_of_its_lease(machine, start, wrong):
    server, holders = start(GPUSTAT_HOST_ROOT="/")
    owner = identity.process_ref(os.getpid())
    owner.MergeFrom(type(owner)(**wrong))
    assert not holders.granted(8 * GIB, process=owner).lease.attributed
    use(machine, **{f"p{os.getpid()}": 8})
    assert leases(server)[1] == 16


def test_a_pod_may_own_a_lease_before_it_starts(machine, start):
    server, holders = start()
    holders.granted(8 * GIB, workload={"pod_namespace": "ml", "pod_name": "train"})
    run_pod(machine, machine.gpus[0], "train", UID, 5 * GIB)
    machine.gpus[0].memory = memory(32 * GIB, 0, 5 * GIB)
    machine.save()
    eventually(lambda: leases(server) == ([(8, 5)], 24))


def test_a_fault_is_sent_to_the_holder_and_does_not_end_the_lease(machine, start):
    server, holders = start(2)
    call = holders.granted(GIB, filter=ON_0)
    with machine.broken(Error.GPU_IS_LOST, machine.gpus[0]):
        assert [fault.code for fault in next(call).granted.faults] == ["GPU_LOST"]
        assert leases(server) == ([(1, 0)], 0)
    assert not next(call).granted.faults


def test_reclaiming_a_live_lease_takes_it_over(start):
    server, holders = start()
    old = holders.granted(30 * GIB)
    new = holders.granted(30 * GIB, reclaim=old.lease)
    assert new.lease == old.lease
    assert ending_of(old) == ("ABORTED", "LEASE_TAKEN_OVER")
    assert leases(server) == ([(30, 0)], 2)


def test_after_a_restart_reclaims_come_first(machine, start):
    server, holders = start()
    held = holders.granted(20 * GIB)
    waiter = holders.waiting(20 * GIB)
    assert server.stop() == 0
    assert ending_of(held) == ending_of(waiter) == ("UNAVAILABLE", "SHUTTING_DOWN")

    machine.gpus[0].memory = memory(32 * GIB, 0, 20 * GIB)  # The holder is using its lease.
    server, holders = start(1, "--lease-grace", "10m")
    assert holders.refused(GIB, wait=False) == ("RESOURCE_EXHAUSTED", "RECOVERING")
    assert reasons(holders.waiting(GIB).waiting) == ["RECOVERING"]
    assert holders.granted(20 * GIB, reclaim=held.lease).lease == held.lease
    assert holders.refused(20 * GIB, reclaim={"id": "x", "uuids": held.lease.uuids}) == LOST
    assert holders.refused(GIB, reclaim={"id": "x", "uuids": [uuid_of(9)]}) == LOST
    assert server.stop(signal.SIGKILL)

    _server, holders = start()
    assert holders.refused(20 * GIB, reclaim=held.lease) == LOST


def test_a_late_reclaim_is_credited_with_its_own_use(machine, start):
    use(machine, **{f"p{os.getpid()}": 20})
    _server, holders = start(patch=patches.wait_for_slow_lookups, GPUSTAT_HOST_ROOT="/")
    me, lease = identity.process_ref(os.getpid()), {"id": "x", "uuids": [uuid_of(0)]}
    assert holders.granted(24 * GIB, reclaim=lease, process=me).lease.id == "x"


def test_a_reclaim_waits_through_an_outage(machine, start, tmp_path):
    (pause := tmp_path / "pause").touch()
    server, holders = start(1, "--pause-file", pause)
    call = holders.call(8 * GIB, reclaim={"id": "x", "uuids": [uuid_of(0)]})
    assert holders.refused(GIB) == ("UNAVAILABLE", "PAUSED")
    pause.unlink()
    assert grant_of(call).id == "x"
    assert leases(server)[1] == 24


def test_a_reclaim_waits_for_a_gpu_whose_uuid_is_not_read_yet(machine, start):
    machine.break_calls(Error.UNKNOWN, machine.gpus[1])
    server, holders = start(2, "--lease-grace", "10m")
    call = holders.call(30 * GIB, reclaim={"id": "x", "uuids": [uuid_of(1)]})
    by_uuid = {"devices": [uuid_of(1)]}
    assert holders.refused(GIB, filter=by_uuid) == ("UNAVAILABLE", "NO_READING")
    server.fresh()
    machine.repair()
    assert grant_of(call).id == "x"


def test_leases_count_as_streams_and_bad_requests_are_named(start):
    _server, holders = start(1, "--max-streams", 1)
    for bad in (
        {"holder": "x" * 254},
        {"workload": {"pod_name": "no-namespace"}},
        {"workload": {}},
        {"process": {"pid": -1}},
        {"reclaim": {"uuids": [uuid_of(0)]}},
        {"reclaim": {"id": "x", "uuids": [uuid_of(0)] * 2}, "gpu_count": 2},
    ):
        assert holders.refused(GIB, **bad) == ("INVALID_ARGUMENT", "BAD_REQUEST")
    holders.granted(GIB)
    assert holders.refused(GIB) == ("RESOURCE_EXHAUSTED", "TOO_MANY_STREAMS")


def test_a_waiter_holds_gpus_back_from_leases_but_not_for_an_unleased_process(machine, start):
    machine.add_process(machine.gpus[0], "notebook")
    server, holders = start(4)
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    large = holders.waiting(gpu_count=4, holder="large")
    assert (
        "in use by a process of 1000, notebook (PID 5000000)" in large.waiting.verdicts[0].message
    )
    holders.granted(filter=ON_1, holder="small")
    assert [gpu.sharing.idle for gpu in server.fresh().gpus] == [False, False, True, True]

    machine.gpus[0].processes.clear()
    machine.save()
    sharing = server.fresh().gpus[2].sharing
    assert (sharing.held_back, sharing.idle, sharing.available_bytes) == (True, False, 0)
    assert holders.refused(wait=False) == NO_ROOM
    table = run("show", "--server", server.address).stdout.splitlines()[2:7]
    marks = [line.rpartition("  ")[2] for line in table]
    assert marks == ["Lease", "held back", "leased", "held back", "held back"]


def test_queue_lists_holders_and_waiters(start):
    server, holders = start(2)
    command = ("queue", "--server", server.address)
    assert run(*command).stdout == "No lease is held.\n\nNobody is waiting.\n"
    holders.granted(8 * GIB, gpu_count=2, holder="train")
    holders.granted(GIB, filter=ON_1, holder="train")
    holders.waiting(gpu_count=2, holder="sweep \x1b[2J")
    lines = [re.sub(r"0:\d\d", "AGE", line).split() for line in run(*command).stdout.splitlines()]
    assert lines == [
        ["GPUs", "Memory", "Held", "Holder"],
        ["0,1", "8,192", "MiB", "AGE", "train"],
        ["1", "1,024", "MiB", "AGE", "train"],
        [],
        ["Queue", "GPUs", "Memory", "Waited", "Waiter"],
        ["1", "2", "whole", "AGE", "sweep", "\\x1b[2J"],
    ]
    assert json.loads(run(*command, "--json").stdout)["snapshot"]["waiter_count"] == 1


def test_long_names_cannot_make_a_snapshot_too_large_for_others(machine, start):
    machine.gpus += [numbered_gpu(number) for number in range(4, 8)]
    server, holders = start(8, *HTTP)
    name = "\U0001f600" * 253
    fields = ("pod_namespace", "pod_name", "pod_uid", "slurm_job_id")
    demand = {"gpu_count": 8, "holder": name, "workload": dict.fromkeys(fields, name)}
    assert all(map(grant_of, [holders.call(MIB, **demand) for _ in range(110)]))
    with channel_to(server.address) as channel:  # This has gRPC's default limit of 4 MiB.
        snapshot = GpuStatsStub(channel).GetSnapshot(GetSnapshotRequest()).snapshot
    for gpu in snapshot.gpus:
        *listed, rest = gpu.sharing.tenants
        assert len(listed) + rest.omitted_lease_count == 110 > len(listed) > 10
        assert sum(tenant.leased_bytes for tenant in gpu.sharing.tenants) == 110 * MIB
    assert re.search(r"gpustat_leases{.*} 110", fetch(f"http://{server.http_address}/metrics")[1])
    assert holders.refused(gpu_count=8, wait=False) == NO_ROOM


def test_leases_that_are_summed_up_cost_the_same():
    leases = [Tenant(leased_bytes=5, used_bytes=used) for used in (None, 1, 9, 7, 5)]
    summed = list(listing.within(leases, 0))
    assert sum(tenant.omitted_lease_count for tenant in summed) == 5
    for measure in (max, lambda leased, _used: leased, lambda _leased, used: used):
        whole, short = (
            sum(measure(t.leased_bytes, t.used_bytes) for t in ts) for ts in (leases, summed)
        )
        assert short == whole
