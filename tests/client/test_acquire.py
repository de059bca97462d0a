"""`acquire`, `release`, and what a `HeldLease` is and tells."""

import asyncio
import copy
import gc
import logging
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpustat_client import AsyncClient, Client, HeldLease, _lease
from gpustat_svc.testing import SimulatedServer
from tests.double.machine import GIB, Process, memory, uuid_of
from tests.harness import TIMEOUT_SECONDS, eventually


def tenants(server):
    return server.fresh().gpus[0].sharing.tenants


async def test_acquire_obeys_the_callers_variable_and_lease_ignores_it(machine, serve, monkeypatch):
    server = serve()
    for name, value in (machine.environment | {"CUDA_VISIBLE_DEVICES": "2,3"}).items():
        monkeypatch.setenv(name, value)
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        assert server.client.acquire(wait=False).uuids == (uuid_of(2),)
        assert (await client.acquire(wait=False)).uuids == (uuid_of(3),)
        with server.client.lease(wait=False) as lease:
            assert lease.uuids == (uuid_of(0),)


def test_release_works_from_any_thread_any_number_of_times(start):
    server = start()
    for linger in (None, 600):
        lease = server.client.acquire(wait=False, linger=linger)
        assert (lease.held, lease.attributed) == (True, True)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda _number, lease=lease: lease.release(), range(4)))
        assert (lease.held, lease.lost) == (False, None)
        assert server.client.find_fit().fits
    with server.client.lease(wait=False) as second:
        lease.release()
        assert not server.client.find_fit().fits
        second.release()
        assert server.client.find_fit().fits


def test_leases_that_are_lost_together_can_release_each_other(start):
    server, leases, ended, both = start(), [], [], threading.Barrier(2)

    def release_all(_error):
        both.wait(TIMEOUT_SECONDS)
        for lease in leases:
            lease.release()
        ended.append(True)

    leases += [server.client.acquire(GIB, on_lost=release_all) for _ in range(2)]
    taken = [server.client.reclaim(lease.token) for lease in leases]
    eventually(lambda: len(ended) == 2)
    assert [lease.lost.code for lease in leases] == ["LEASE_TAKEN_OVER"] * 2
    assert ([lease.held for lease in taken], len(tenants(server))) == ([True, True], 2)


async def test_an_async_release_works_with_or_without_await(start):
    server = start()
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        for linger in (None, 600):
            lease = await client.acquire(wait=False, linger=linger)
            assert isinstance(lease, HeldLease)
            await asyncio.gather(lease.release(), lease.release())
            await lease.release()
            assert (lease.held, (await client.find_fit()).fits) == (False, True)
            for call in (lambda release: asyncio.sleep(0, release()), asyncio.to_thread):
                await call((await client.acquire(wait=False, linger=linger)).release)
                await asyncio.to_thread(eventually, lambda: not tenants(server))


def test_a_release_without_await_outlasts_the_event_loop(start):
    server = start()

    async def main():
        async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
            (await client.acquire(linger=600)).release()

    asyncio.run(main())
    eventually(lambda: not tenants(server))


@pytest.mark.parametrize("linger", [None, 600])
@pytest.mark.parametrize("is_in_loop", [False, True])
def test_a_release_without_await_needs_no_running_loop(start, linger, is_in_loop):
    server, loop = start(), asyncio.new_event_loop()
    client = AsyncClient(server.address, timeout=TIMEOUT_SECONDS)
    lease = loop.run_until_complete(client.acquire(linger=linger))
    if is_in_loop:
        loop.call_soon(lease.release), loop.call_soon(loop.stop), loop.run_forever()
    else:
        lease.release()
    eventually(lambda: not tenants(server))
    loop.run_until_complete(lease.release())
    loop.run_until_complete(client.close())
    loop.close()


async def test_a_lease_stays_held_when_every_reference_to_it_is_dropped(start):
    server = start()
    tokens = [
        Client(server.address).acquire(GIB).token,
        Client(server.address).lease(GIB).__enter__().token,
        (await AsyncClient(server.address).acquire(GIB)).token,
        (await AsyncClient(server.address).lease(GIB).__aenter__()).token,
    ]
    for _ in range(3):  # The loop closes an abandoned generator in a task of its own.
        gc.collect()
        assert len(await asyncio.to_thread(tenants, server)) == 4
    for token in tokens:
        server.client.reclaim(token).release()


async def test_lease_decorates_a_function_for_each_of_its_calls(start):
    server = start()
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:

        @server.client.lease(GIB)
        def blocking():
            return len(tenants(server))

        @client.lease(GIB)
        async def awaitable():
            return len(tenants(server))

        for _ in range(2):
            assert blocking() == 1
            await asyncio.to_thread(eventually, lambda: not tenants(server))
            assert await awaitable() == 1
            await asyncio.to_thread(eventually, lambda: not tenants(server))


def test_a_lease_can_be_copied_and_pickled_and_its_repr_has_no_token(machine, start):
    server = start()
    lease = server.client.acquire()
    machine.raise_xid(machine.gpus[0], 13)
    assert [xid.code for xid in eventually(lambda: lease.xids)] == [13]
    copies = [copy.copy(lease), copy.deepcopy(lease), pickle.loads(pickle.dumps(lease))]
    assert copies == [lease] * 3
    assert lease.token.isascii()
    assert lease.token.isprintable()
    assert lease.token not in repr(lease)
    copies[-1].release()
    assert (lease.held, server.client.find_fit().fits) == (False, True)


def test_an_overrun_is_logged_once_however_it_grows(machine, start, caplog):
    server, (gpu,) = start(), machine.gpus
    lease = server.client.acquire(10 * GIB)
    for used in (20, 30, 52):
        gpu.processes, gpu.memory = [Process(os.getpid(), used * GIB)], memory(used=used * GIB)
        machine.save()
        size = f"{used * 1024:,} MiB"
        eventually(lambda size=size: server.fresh() and size in str(lease.warnings))
    assert [warning.code for warning in lease.warnings] == ["LEASE_OVERRUN"]
    (record,) = eventually(lambda: caplog.records)
    assert (record.name, record.levelno) == ("gpustat_client.lease", logging.WARNING)
    assert record.getMessage() == lease.warnings[0].message.replace(size, "20,480 MiB")
    gpu.processes, gpu.memory = [], memory()
    machine.save()
    eventually(lambda: server.fresh() and not lease.warnings)


def test_a_waiter_that_reads_its_grant_late_queues_again_if_the_gpu_has_failed(monkeypatch):
    with SimulatedServer(2) as server, Client(server.address) as client:
        handle, granted = _lease.LeaseSession.handle_response, []

        def handle_late(session, response):
            if response.HasField("granted") and not granted:
                granted.extend(response.granted.uuids)
                server.raise_xid(0, 79)
                session._call_time -= 60
            return handle(session, response)

        monkeypatch.setattr(_lease.LeaseSession, "handle_response", handle_late)
        lease = client.acquire(linger=600)
        assert [*granted, *lease.uuids] == [gpu.uuid for gpu in client.snapshot().gpus]
        assert not client.snapshot(max_age=0).gpus[0].sharing.tenants
