"""The clients' lease context managers."""

import asyncio
import signal
import threading

import pytest

from gpustat_client import (
    AsyncClient,
    Client,
    GpuStatsError,
    LeaseLostError,
    NeverFitsError,
    NoRoomError,
    UnavailableError,
)
from gpustat_svc.v1.snapshot_pb2 import Workload
from tests.double.machine import GIB, Error, memory
from tests.harness import TIMEOUT_SECONDS, eventually


def tenants(server):
    return server.fresh().gpus[0].sharing.tenants


def test_a_lease_is_released_as_soon_as_its_block_ends(machine, start):
    server = start()
    for _ in range(10):
        with server.client.lease(wait=False) as lease:
            assert lease.uuids == (machine.gpus[0].uuid,)
            assert (lease.held, lease.attributed) == (True, True)
        assert not lease.held
        assert server.client.find_fit().fits
    with server.client.lease(GIB, owner=Workload(slurm_job_id="7"), holder="sbatch"):
        (tenant,) = tenants(server)
        assert (tenant.lease_holder, tenant.workload.slurm_job_id) == ("sbatch", "7")


def test_a_wait_reports_its_position_and_times_out(start):
    server, updates = start(), []
    with server.client.lease():
        with (
            pytest.raises(NoRoomError, match="GPU 0 is leased whole") as error,
            server.client.lease(GIB, wait=0.3, on_wait=updates.append),
        ):
            pass
        assert (error.value.code, updates[0].position) == ("NO_ROOM", 1)
        eventually(lambda: not server.fresh().waiters)


def test_a_lease_is_reclaimed_after_a_restart_or_reported_lost(machine, start, caplog):
    server, losses = start(), []
    with Client(server.address) as client, client.lease(60 * GIB, on_lost=losses.append) as lease:
        server.stop(signal.SIGKILL)
        eventually(lambda: not lease.held)
        machine.gpus[0].memory = memory(used=60 * GIB)
        server = start("--lease-grace", "10m")
        eventually(lambda: lease.held and tenants(server))
        with machine.broken(Error.GPU_IS_LOST, machine.gpus[0]):
            eventually(lambda: lease.faults)
        server.stop()
        start()  # This server has no grace period, and another process is using the memory.
        eventually(lambda: losses)
        assert (lease.held, lease.lost, losses[0].code) == (False, losses[0], "LEASE_LOST")
    assert {record.name for record in caplog.records} == {"gpustat_client.lease"}


def test_a_waiter_keeps_waiting_across_a_restart(machine, start):
    machine.gpus[0].memory = memory(used=79 * GIB)
    servers = [start()]

    def restart_once(_waiting):
        if len(servers) == 1:
            servers[0].stop()
            machine.gpus[0].memory = memory()
            servers.append(start())

    with Client(servers[0].address) as client, client.lease(8 * GIB, on_wait=restart_once):
        assert len(tenants(servers[1])) == 1


def test_closing_the_client_ends_a_wait_and_a_lease(start):
    server = start()
    client = Client(server.address)
    with client.lease() as lease:
        closer = threading.Thread(target=client.close)
        with (
            pytest.raises(GpuStatsError, match="closed"),
            client.lease(on_wait=lambda _waiting: closer.ident or closer.start()),
        ):
            pass
        eventually(lambda: not lease.held and not tenants(server))


def test_a_lease_fails_at_once_without_a_server(socket_path):
    with pytest.raises(GpuStatsError, match="Cannot reach"), Client(f"unix:{socket_path}").lease():
        pass


async def test_the_async_client_cancels_a_wait_and_reclaims_a_lease(start):
    server, losses = start(), []
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        waiting = asyncio.Event()

        async def wait_until_cancelled():
            async with client.lease(on_wait=lambda _waiting: waiting.set()):
                raise AssertionError("Granted twice.")

        async with client.lease(GIB, on_lost=losses.append) as lease:
            task = asyncio.create_task(wait_until_cancelled())
            await waiting.wait()
            task.cancel()
            await asyncio.to_thread(eventually, lambda: not server.fresh().waiters)
            await asyncio.to_thread(server.stop)
            server = await asyncio.to_thread(start)
            await asyncio.to_thread(eventually, lambda: tenants(server) and lease.held)
        assert (lease.held, losses) == (False, [])
        await asyncio.to_thread(eventually, lambda: not tenants(server))
        async with AsyncClient(server.address) as fresh:
            assert (await fresh.find_fit()).fits


def test_each_refusal_has_its_own_class(start):
    client = start().client
    with pytest.raises(NeverFitsError), client.lease("1TiB"):
        pass
    with client.lease(), pytest.raises(NoRoomError), client.lease("1GiB", wait=False):
        pass


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_wait_that_ends_while_the_server_is_away_is_not_a_lack_of_room(start, kind):
    server = start()
    arguments = {"wait": 1.5, "on_wait": lambda _waiting: server.process.terminate()}
    with server.client.lease(), pytest.raises(UnavailableError):  # noqa: PT012
        if kind == "sync":
            with server.client.lease(**arguments):
                pass
        async with AsyncClient(server.address) as client, client.lease(**arguments):
            pass


async def test_async_callbacks_are_awaited(machine, start):
    server, seen, lost, cleaned_up = start(), [], asyncio.Event(), asyncio.Event()

    async def on_wait(waiting):
        await asyncio.sleep(0)
        seen.append(waiting.position)
        blocker.close()

    async def on_lost(error):
        seen.append(type(error))
        lost.set()
        await asyncio.sleep(0.1)  # The block ends meanwhile.
        cleaned_up.set()

    with Client(server.address) as blocker, blocker.lease():
        async with (
            AsyncClient(server.address) as client,
            client.lease("60GiB", on_wait=on_wait, on_lost=on_lost),
        ):
            server.stop(signal.SIGKILL)
            machine.gpus[0].memory = memory(used=60 * GIB)
            machine.add_process(machine.gpus[0], used=60 * GIB)
            start()
            await asyncio.wait_for(lost.wait(), TIMEOUT_SECONDS)
    await asyncio.wait_for(cleaned_up.wait(), TIMEOUT_SECONDS)
    assert seen == [1, LeaseLostError]
