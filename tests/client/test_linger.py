"""Leases that linger, their tokens, and `reclaim`."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from gpustat_client import (
    AsyncClient,
    Client,
    LeaseLostError,
    UnavailableError,
    Workload,
    _lease,
    _lease_token,
)
from tests.double.machine import GIB, Process, memory
from tests.harness import TIMEOUT_SECONDS, environment, eventually

HOLDER = """
import sys, gpustat_client
lease = gpustat_client.Client(sys.argv[1]).acquire("20GiB", holder="first", linger=600)
print(lease.token, flush=True)
sys.stdin.read()
"""
# Programs store tokens, so this one must always work. It is for 1 GiB on GPU 0 of the double.
STORED_TOKEN = (
    "gpustat1.CggIgICAgAQYARIGc3RvcmVkMjwKEDAxMjM0NTY3ODlhYmNkZWYSKEdQVS1hM"
    "GMwZmZlZS0wMDAwLTQwMDAtODAwMC0wMDAwMDAwMDAwMDBCAwjYBA.4ea9d93c"
)


def tenants(server):
    return server.fresh().gpus[0].sharing.tenants


def lingering(server):
    """Return, for each lease, whether it has no holder now."""
    return [tenant.HasField("linger_end_time") for tenant in tenants(server)]


def test_another_process_takes_up_a_lease_and_becomes_its_owner(machine, start):
    server, (gpu,) = start(), machine.gpus
    command, pipe = [sys.executable, "-c", HOLDER, server.address], subprocess.PIPE
    with subprocess.Popen(command, env=environment(), stdin=pipe, stdout=pipe, text=True) as holder:
        token = holder.stdout.readline()
        holder.kill()
    eventually(lambda: lingering(server) == [True])
    gpu.processes, gpu.memory = [Process(os.getpid(), 5 * GIB)], memory(used=5 * GIB)
    machine.save()
    with Client(server.address) as client:
        lease = client.reclaim(token)
        assert (lease.uuids, lease.held, lease.token) == ((gpu.uuid,), True, token.strip())
        eventually(lambda: [tenant.used_bytes for tenant in tenants(server)] == [5 * GIB])
        (tenant,) = tenants(server)
        assert (tenant.lease_holder, tenant.leased_bytes) == ("first", 20 * GIB)
        assert lingering(server) == [False]
    eventually(lambda: lingering(server) == [True])
    server.client.reclaim(token).release()
    eventually(lambda: not tenants(server))
    with pytest.raises(LeaseLostError):
        server.client.reclaim(token)


def test_a_token_keeps_an_owner_that_was_given_until_another_is(start):
    server = start()
    lease = server.client.acquire(GIB, owner=Workload(slurm_job_id="7"), linger=600)
    for owner, job in [(None, "7"), (Workload(slurm_job_id="8"), "8"), (None, "8")]:
        latest = server.client.reclaim(lease.token, owner=owner)
        assert [tenant.workload.slurm_job_id for tenant in tenants(server)] == [job]
    latest.release()


def test_an_owner_that_is_given_later_outlasts_the_first_token_and_a_restart(start):
    server = start()
    with Client(server.address) as client:
        first = client.acquire(GIB, linger=600).token
        second = client.reclaim(first, owner=Workload(slurm_job_id="8")).token
        client.reclaim(first)
        assert [tenant.workload.slurm_job_id for tenant in tenants(server)] == ["8"]
    server.stop()
    server = start()
    for token in (second, first):
        server.client.reclaim(token)
        assert [tenant.workload.slurm_job_id for tenant in tenants(server)] == ["8"]


async def test_a_holder_cannot_release_a_lease_that_was_taken_over(start):
    server = start()
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        old = await client.acquire(linger=600)
        new = server.client.reclaim(old.token)  # This blocks the loop, so `old` is not told.
        await old.release()
    assert (server.client.find_fit().fits, new.held, new.lost) == (False, True, None)


def test_a_lease_without_linger_cannot_be_reclaimed_once_it_is_released(start):
    server = start()
    (lease := server.client.acquire()).release()
    eventually(lambda: not tenants(server))
    with pytest.raises(LeaseLostError, match="it has ended"):
        server.client.reclaim(lease.token)


def test_a_reclaim_that_the_driver_holds_up_says_so(start, tmp_path):
    (pause := tmp_path / "pause").touch()
    server = start("--pause-file", pause)
    eventually(lambda: server.client.config().server.findings)
    with Client(server.address, timeout=2) as client, pytest.raises(UnavailableError) as raised:
        client.reclaim(STORED_TOKEN)
    assert raised.value.code == "PAUSED"


async def test_only_the_end_of_a_program_or_task_lets_a_blocks_lease_linger(start):
    server = start()

    async def check(lease, lingers):
        assert not lease.held
        expected = [True] if lingers else []
        await asyncio.to_thread(eventually, lambda: lingering(server) == expected)
        if lingers:
            await (await client.reclaim(lease.token)).release()

    def end_with(error):
        if error:
            raise error

    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        for error in (None, LookupError, SystemExit, KeyboardInterrupt, asyncio.CancelledError):
            lingers = error not in (None, LookupError)
            with suppress(error or ()), server.client.lease(linger=600) as lease:
                end_with(error)
            await check(lease, lingers)
            with suppress(error or ()):
                async with client.lease(linger=timedelta(minutes=10)) as lease:
                    end_with(error)
            await check(lease, lingers)
        async with AsyncClient(server.address) as closed, closed.lease(linger=600) as lease:
            await closed.close()
        await check(lease, lingers=True)


def test_a_linger_that_has_run_out_cannot_be_reclaimed(start):
    server = start()
    with Client(server.address) as client:
        lease = client.acquire(linger=0.2)
    eventually(lambda: not tenants(server))
    with pytest.raises(LeaseLostError):
        server.client.reclaim(lease.token)


@pytest.mark.parametrize("grants_read", [1, 2], ids=["at the grant", "at its confirmation"])
async def test_a_lease_that_the_caller_never_got_does_not_linger(start, monkeypatch, grants_read):
    server, handle, grants = start(), _lease.LeaseSession.handle_response, []

    def give_up_at_the_grant(session, response):
        grants.append(response.granted)
        if len(grants) < grants_read:
            return handle(session, response)
        session.publish(UnavailableError("Too late.", None))
        return True

    monkeypatch.setattr(_lease.LeaseSession, "handle_response", give_up_at_the_grant)
    with pytest.raises(UnavailableError, match="Too late"):
        server.client.acquire(linger=600, wait=False)
    eventually(lambda: not tenants(server))
    grants.clear()
    async with AsyncClient(server.address) as client:
        with pytest.raises(UnavailableError, match="Too late"):
            await client.acquire(linger=600, wait=False)
    eventually(lambda: not tenants(server))


def test_reclaim_waits_for_a_restarting_server_and_never_queues(start):
    server = start()
    with Client(server.address) as client:
        token = client.acquire(linger=600).token
    server.stop(signal.SIGKILL)
    with Client(server.address, timeout=0.3) as client, pytest.raises(UnavailableError):
        client.reclaim(token)
    with ThreadPoolExecutor() as threads, Client(server.address, timeout=TIMEOUT_SECONDS) as client:
        reclaimed = threads.submit(client.reclaim, token)
        server = start()
        assert reclaimed.result().held
    eventually(lambda: lingering(server) == [True])
    server.stop()
    server = start()
    with server.client.lease(GIB), pytest.raises(LeaseLostError):
        server.client.reclaim(token)
    assert server.client.reclaim(token).held


def test_reclaim_waits_out_a_grace_period_that_is_longer_than_its_timeout(start):
    server = start("--lease-grace", "4s")
    server.fresh()
    with Client(server.address, timeout=2) as client:
        assert client.reclaim(STORED_TOKEN).held
        assert not server.fresh().recovering


def test_a_release_that_cannot_reach_the_server_gives_up_and_says_so(start, caplog):
    server = start()
    server.fresh()
    with Client(server.address, timeout=2) as client:
        lease = client.acquire(linger=600)
        server.stop(signal.SIGKILL)
        lease.release()
    eventually(lambda: "could not be released, so it may linger for 600 s" in caplog.text)
    assert not lease.held


def test_a_stored_token_of_the_first_format_still_works(start):
    server = start()
    with Client(server.address) as client:
        client.reclaim(STORED_TOKEN)
    eventually(lambda: lingering(server) == [True])
    assert [(t.lease_holder, t.leased_bytes) for t in tenants(server)] == [("stored", GIB)]


def test_every_damage_to_a_token_is_a_clear_error(closed_port):
    cut = [STORED_TOKEN[:length] for length in range(len(STORED_TOKEN))]
    changed = [
        f"{STORED_TOKEN[:at]}{other}{STORED_TOKEN[at + 1 :]}"
        for at in range(len(STORED_TOKEN))
        for other in {"A", "2", ".", "\udc80"} - {STORED_TOKEN[at]}
    ]
    with Client(closed_port) as client:
        for token in [*cut, *changed, STORED_TOKEN * 2, None, STORED_TOKEN.encode()]:
            with pytest.raises(ValueError, match=r"^token is (damaged|not a lease's token)"):
                client.reclaim(token)
    with pytest.raises(ValueError, match="from a newer client"):
        _lease_token.decode(STORED_TOKEN.replace("gpustat1", "gpustat2"))


@pytest.mark.parametrize("linger", [-1, 3601, timedelta(days=1), float("nan"), "10m", True])
def test_a_bad_linger_is_refused_before_any_call(closed_port, linger):
    with Client(closed_port) as client:
        with pytest.raises(ValueError, match=r"^linger is"):
            client.acquire(linger=linger)
        with pytest.raises(ValueError, match=r"^linger is"), client.lease(linger=linger):
            pass
