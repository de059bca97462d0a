"""Memory that could be leased twice: by two servers, or as a GPU and as its MIG devices."""

import signal

import pytest

from gpustat_svc.agent.store.locks import KEY_BITS, DirectoryLocks, has_server
from tests.capacity.holders import Holders, grant_of
from tests.capacity.patches import wait_briefly_for_other_servers
from tests.double.machine import GIB, Mig, numbered_gpu, uuid_of
from tests.harness import eventually

NO_ROOM = ("RESOURCE_EXHAUSTED", "NO_ROOM")
MIG_SLOTS = {0: Mig(uuid_of(1, "MIG")), 1: Mig(uuid_of(2, "MIG"), (2, 0))}


@pytest.fixture
def machine(machine):
    del machine.gpus[1:]
    return machine


def holders_on(server):
    return [tenant.lease_holder for tenant in server.client.snapshot().gpus[0].sharing.tenants]


def test_only_one_of_two_servers_leases_out_a_gpu(serve):
    servers = serve("--interval", "1h"), serve("--interval", "1h")
    with Holders(servers[0].address) as first, Holders(servers[1].address) as second:
        calls = first.call(70 * GIB, holder="a"), second.call(70 * GIB, holder="b")
        answers = [next(call).WhichOneof("state") for call in calls]
        assert sorted(answers) == ["granted", "waiting"]
        winner, loser = answers.index("granted"), answers.index("waiting")
        assert holders_on(servers[loser]) == ["another server"]
        (verdict,) = servers[loser].client.find_fit(GIB).verdicts
        assert (verdict.code, verdict.available_bytes) == ("BUSY", 0)
        assert not servers[loser].fresh().gpus[0].sharing.idle
        calls[winner].cancel()
        grant_of(calls[loser])
        eventually(lambda: holders_on(servers[winner]) == ["another server"])


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_gpu_is_kept_for_the_holders_of_a_server_that_restarts(serve, how):
    first, other = serve(), serve()
    with Holders(first.address) as holders, Holders(other.address) as others:
        lease = holders.granted(70 * GIB).lease
        others.waiting(70 * GIB)
        first.stop(how)
        assert not other.client.find_fit(GIB).fits
        with Holders(serve().address) as again:
            assert again.granted(70 * GIB, reclaim=lease).lease.uuids == lease.uuids
            assert other.fresh().waiter_count == 1


def test_a_server_that_stays_away_gives_up_its_gpus(serve):
    first, other = serve(), serve(patch=wait_briefly_for_other_servers)
    with Holders(first.address) as holders, Holders(other.address) as others:
        holders.granted()
        waiter = others.waiting()
        first.stop(signal.SIGKILL)
        grant_of(waiter)


def test_holders_are_warned_if_two_servers_have_missed_each_others_locks(machine, serve):
    first, other = serve("--interval", "1h"), serve(patch=wait_briefly_for_other_servers)
    with Holders(first.address) as holders, Holders(other.address) as others:
        calls = holders.granted(70 * GIB), others.waiting(70 * GIB)
        first.process.send_signal(signal.SIGSTOP)
        try:
            machine.delete_state_dir()
            grant_of(calls[1])
        finally:
            first.process.send_signal(signal.SIGCONT)
        for call in calls:
            (warning,) = next(r.granted.warnings for r in call if r.granted.warnings)
            assert warning.message == "Another server has leased out GPU 0 too."
        assert "LEASE_INTRUDED" in [event.code for event in other.client.events().events]
        calls[1].cancel()
        assert not next(calls[0]).granted.warnings


def test_two_servers_can_each_lease_out_a_mig_device_of_one_gpu(machine, serve):
    machine.gpus[0].enable_mig(MIG_SLOTS)
    with Holders(serve().address) as first, Holders(serve().address) as second:
        uuids = [holders.granted(allow_mig=True).lease.uuids[0] for holders in (first, second)]
        assert sorted(uuids) == [uuid_of(1, "MIG"), uuid_of(2, "MIG")]
        assert first.refused(GIB, allow_mig=True, wait=False) == NO_ROOM


def test_locks_show_each_servers_keys_and_follow_a_new_directory(tmp_path):
    directory, servers = tmp_path / "state", [DirectoryLocks() for _ in range(3)]
    keys = [{1, 2, 3}, {2, (1 << KEY_BITS) - 1}, set()]
    for locks, own in zip(servers, keys, strict=True):
        locks.follow(directory)
        locks.hold(own)
    for _ in range(2):
        directory.mkdir()
        assert not has_server(directory)
        for locks in servers:
            locks.follow(directory)
        assert sorted(servers[2].held_by_others().values(), key=len) == [keys[1], keys[0]]
        assert has_server(directory)
        directory.rmdir()
    servers[0].hold({2}), servers[1].close(), servers[1].follow(tmp_path)
    assert list(servers[2].held_by_others().values()) == [{2}]
    assert not has_server(tmp_path)
    servers[0].close(), servers[2].close()


@pytest.mark.parametrize("size", [None, GIB])
def test_mig_devices_are_not_leased_under_a_lease_of_their_gpu(machine, serve, size):
    with Holders(serve().address) as holders:
        call = holders.granted(size)
        machine.gpus[0].enable_mig(MIG_SLOTS)
        machine.save()
        assert holders.refused(GIB, allow_mig=True, wait=False) == NO_ROOM
        assert [fault.code for fault in next(call).granted.faults] == ["MIG_ENABLED"]
        waiter = holders.waiting(allow_mig=True)
        call.cancel()
        assert grant_of(waiter).uuids[0].startswith("MIG-")


def test_a_gpu_is_not_leased_under_a_lease_of_one_of_its_former_mig_devices(machine, serve):
    machine.gpus[0].enable_mig(MIG_SLOTS)
    with Holders(serve().address) as holders:
        call = holders.granted(allow_mig=True)
        machine.gpus[0] = numbered_gpu(0)
        machine.save()
        waiter = holders.waiting()
        assert [fault.code for fault in next(call).granted.faults] == ["DEVICE_GONE"]
        call.cancel()
        assert grant_of(waiter).uuids == [uuid_of(0)]
