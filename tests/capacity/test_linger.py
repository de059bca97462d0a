"""Leases that outlast their calls."""

from tests.capacity.holders import Holders, ending_of, grant_of
from tests.double.machine import GIB
from tests.harness import eventually

HOUR = {"seconds": 3600}
LOST = ("ABORTED", "LEASE_LOST")


def leases(server):
    return list(server.fresh().gpus[0].sharing.tenants)


def lingering(server):
    return [lease for lease in leases(server) if lease.HasField("linger_end_time")]


def test_a_lease_lingers_until_it_is_reclaimed_and_released(machine, serve):
    del machine.gpus[1:]
    server = serve("--interval", "1h")
    with Holders(server.address) as holders:
        first = holders.granted(70 * GIB, holder="scheduler", linger=HOUR)
        assert not lingering(server)
        first.cancel()
        (tenant,) = eventually(lambda: lingering(server))
        assert 3500 < tenant.linger_end_time.seconds - server.fresh().sample_time.seconds <= 3601
        waiter = holders.waiting(70 * GIB)

        second = holders.granted(70 * GIB, reclaim=first.lease)
        (again,) = leases(server)
        assert not again.HasField("linger_end_time")
        assert (again.lease_holder, again.start_time) == ("scheduler", tenant.start_time)
        second.cancel()
        assert grant_of(waiter).uuids == first.lease.uuids


def test_a_lease_that_has_run_out_goes_to_the_waiter_and_stays_ended(machine, serve):
    del machine.gpus[1:]
    server = serve("--interval", "1h")
    with Holders(server.address) as holders:
        first = holders.granted(linger={"nanos": 300_000_000})
        waiter = holders.waiting()
        first.cancel()
        grant_of(waiter), waiter.cancel()
        eventually(lambda: not leases(server))
        assert holders.refused(reclaim=first.lease) == LOST
    assert [e.message for e in server.client.events().events if e.code == "LEASE_RELEASED"] == [
        "The linger ran out on a lease of anonymous for the whole device.",
        "anonymous released a lease for the whole device.",
    ]


def test_a_reclaim_stops_the_clock_and_a_fault_does_not_end_the_lease(machine, serve):
    server = serve()
    with Holders(server.address) as holders:
        first = holders.granted(GIB, linger={"seconds": 2})
        witness = holders.granted(GIB, linger={"seconds": 2})
        first.cancel()
        machine.raise_xid(machine.gpus[0], 79)
        assert next(witness).granted.faults
        second = holders.granted(GIB, reclaim=first.lease, linger=HOUR, only_if_held=True)
        assert [fault.code for fault in second.lease.faults] == ["XID_79"]
        witness.cancel()
        eventually(lambda: len(leases(server)) == 1)
        assert not lingering(server)


def test_lingering_leases_count_as_streams(serve):
    server = serve("--max-streams", 2)
    with Holders(server.address) as holders:
        calls = [holders.granted(GIB, linger=HOUR) for _ in range(2)]
        for call in calls:
            call.cancel()
        eventually(lambda: len(lingering(server)) == 2)
        assert holders.refused(GIB) == ("RESOURCE_EXHAUSTED", "TOO_MANY_STREAMS")
        holders.granted(GIB, reclaim=calls[0].lease, only_if_held=True).cancel()
        eventually(lambda: len(leases(server)) == 1)
        assert holders.refused(GIB, reclaim=calls[0].lease) == LOST
        holders.granted(GIB)


def test_linger_has_limits(simulated):
    with Holders(simulated.address) as holders:
        for linger in ({"seconds": 3601}, {"nanos": -1}):
            assert holders.refused(GIB, linger=linger) == ("INVALID_ARGUMENT", "BAD_REQUEST")


def test_a_grant_is_not_confirmed_once_its_gpu_has_failed(machine, serve):
    server = serve()
    with Holders(server.address) as holders:
        call = holders.granted()
        machine.raise_xid(machine.gpus[0], 79)
        assert next(call).granted.faults
        assert holders.refused(reclaim=call.lease, only_if_held=True) == LOST
        assert ending_of(call) == LOST
        eventually(lambda: not leases(server))
