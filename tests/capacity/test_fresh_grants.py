"""A grant rests on samples that are newer than its cause."""

import asyncio
import subprocess
from contextlib import ExitStack

import pytest

from gpustat_client import Client
from gpustat_svc.agent.driver import table
from gpustat_svc.agent.leases.lease_request import LeaseState, parse_lease_request
from gpustat_svc.agent.store.records import Cordon
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest
from tests.double.machine import GIB, memory
from tests.harness import TIMEOUT_SECONDS, environment, eventually
from tests.launcher import COMMAND
from tests.sources.virtual_node import VIRTUAL_TIME

PROHIBITED = {"compute_mode": "COMPUTE_MODE_PROHIBITED"}


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("remapped_rows", (0, 1, 0, 1)),
        ("fabric", (2, 0, 0, 0)),
        ("compute_mode", 2),
        ("mig_mode", (1, 1)),
    ],
)
def test_run_keeps_waiting_for_a_gpu_that_failed_just_before_its_job_ended(
    machine, serve, answer, value
):
    del machine.gpus[1:]
    gpu, good = machine.gpus[0], getattr(machine.gpus[0], answer)
    machine.add_process(gpu)
    gpu.memory = memory(used=GIB)
    server = serve()
    command = [COMMAND, "run", "--server", server.address, "echo", "ran"]
    with subprocess.Popen(
        command, env=environment(**machine.environment), stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            eventually(lambda: server.client.snapshot().waiter_count)
            setattr(gpu, answer, value)
            gpu.processes, gpu.memory = [], memory()
            machine.save()
            # Only cached snapshots are asked for, so that the test itself causes no samples.
            eventually(
                lambda: (
                    not (g := server.client.snapshot().gpus[0]).processes
                    and not g.sharing.held_back
                )
            )
            assert "LEASE_GRANTED" not in [event.code for event in server.client.events().events]
            setattr(gpu, answer, good)
            machine.save()
            server.fresh()
            assert job.communicate(timeout=TIMEOUT_SECONDS)[0] == "ran\n"
        finally:
            job.kill()


@pytest.fixture
def ask():
    """Opens a request on a pipeline. Closing its `call` ends it."""
    with ExitStack() as calls:

        def ask(node, *indices, wait=True, **demand):
            demand = demand or {"whole_device": True, "gpu_count": len(indices)}
            demand["filter"] = {"devices": list(map(str, indices))}
            request = parse_lease_request(HoldLeaseRequest(demand=demand, wait=wait))
            request.call = calls.enter_context(ExitStack())
            request.call.enter_context(node.leases.hold(request))
            return request

        yield ask


@VIRTUAL_TIME
async def test_a_waiter_polls_memory_and_has_only_its_own_gpu_sampled_again(
    driver, start_node, ask
):
    driver.use(3, 10)
    waiter = ask(await start_node(interval=3600), 3)
    await asyncio.sleep(0.25)
    assert waiter.state is LeaseState.QUEUED
    await asyncio.sleep(0.5)
    assert driver.run_counts(0.25, 3).keys() == table.MEMORY
    driver.use(3, 0)
    await asyncio.sleep(0.2)
    assert waiter.state is LeaseState.HELD
    assert (driver.run_counts(0.25, 3).keys(), driver.run_counts(0.25, 2).keys()) == (
        table.FIT,
        table.MEMORY,
    )


@VIRTUAL_TIME
@pytest.mark.parametrize("cause", ["job ends", "release", "uncordon", "waiter leaves"])
@pytest.mark.parametrize("milliseconds", range(0, 500, 70))
async def test_no_order_of_a_fault_and_freed_room_gives_a_grant(
    driver, start_node, ask, cause, milliseconds
):
    """The room is freed at each moment of another caller's slow reading, just after the fault."""
    del driver.gpus[2:]
    driver.seconds |= {"memory": 0.02, "processes": 0.02, "fabric": 0.2}
    driver.use(0, 10 * (cause == "job ends"))
    node = await start_node()
    await node.get()
    cordon, earlier = Cordon("GPU-0", 1, "root", ""), None
    if cause == "uncordon":
        node.state.put(cordon)
    elif cause == "release":
        earlier = ask(node, 0)
    elif cause == "waiter leaves":
        ask(node, 1), (earlier := ask(node, 0, 1))
    waiter = ask(node, 0)
    await asyncio.sleep(2)
    assert waiter.state is LeaseState.QUEUED

    node.poller.request(table.FIT)
    await asyncio.sleep(milliseconds / 1000)
    driver.gpus[0]["compute_mode"] = PROHIBITED
    driver.use(0, 0)
    node.state.delete(cordon)
    if cause == "uncordon":
        node.health.changed.set()
    if earlier:
        earlier.call.close()
    await asyncio.sleep(3)
    assert waiter.state is LeaseState.QUEUED
    driver.gpus[0]["compute_mode"] = {"compute_mode": "COMPUTE_MODE_DEFAULT"}
    await asyncio.sleep(11)
    assert waiter.state is LeaseState.HELD


@VIRTUAL_TIME
@pytest.mark.parametrize("sampler", ["memory", "processes", "energy", "remapped_rows", "driver"])
async def test_a_handover_waits_for_at_most_one_call_that_is_not_its_own(
    driver, start_node, ask, sampler
):
    driver.seconds[sampler], driver.has_one_lock = 0.1, True
    node, now = await start_node(), driver.clock.monotonic
    holder, own_seconds = ask(node, 0), 0.1 * (sampler != "energy")
    for number in range(12):
        waiter = ask(node, 0)
        await asyncio.sleep(4 + 0.013 * number)
        holder.call.close()
        released_at, holder = now(), waiter
        await asyncio.sleep(1)
        assert own_seconds <= round(waiter.granted_at - released_at, 3) <= own_seconds + 0.11


@VIRTUAL_TIME
async def test_a_gpu_whose_compute_mode_cannot_be_read_is_not_granted(driver, start_node, ask):
    driver.gpus[0]["compute_mode"] = PROHIBITED
    waiter = ask(await start_node(), 0)
    await asyncio.sleep(1)
    driver.fails["compute_mode", 0] = "FAILED"
    await asyncio.sleep(15)
    assert waiter.state is LeaseState.QUEUED


@VIRTUAL_TIME
async def test_an_uncordon_gives_no_grant_by_a_poll_that_was_deferred(driver, start_node, ask):
    driver.seconds["errors", 1] = 0.2
    node = await start_node(unwatched=True)
    await asyncio.sleep(0.5)
    node.state.put(cordon := Cordon("GPU-0", 1, "root", ""))
    node.health.changed.set()
    await asyncio.sleep(2)
    waiter = ask(node, 0)
    await asyncio.sleep(0.1)
    driver.gpus[0]["compute_mode"] = PROHIBITED
    node.state.delete(cordon)
    node.health.changed.set()
    await asyncio.sleep(2)
    assert waiter.state is LeaseState.QUEUED


@VIRTUAL_TIME
@pytest.mark.parametrize("sampler", ["memory", "remapped_rows"])
async def test_a_gpu_on_which_one_call_is_always_slow_is_granted(driver, start_node, ask, sampler):
    driver.seconds[sampler, 3] = 0.4
    driver.use(3, 10)
    waiter = ask(await start_node(), 3)
    await asyncio.sleep(5)
    driver.use(3, 0)
    await asyncio.sleep(2)
    assert waiter.state is LeaseState.HELD


def test_a_read_only_fit_knows_of_a_fault_from_just_before(machine, serve):
    server = serve("--listen-read-only", "127.0.0.1:0")
    server.fresh()
    machine.gpus[0].remapped_rows = (0, 1, 0, 1)
    machine.save()
    with Client(server.read_only_address, timeout=TIMEOUT_SECONDS) as client:
        assert client.find_fit(devices=0).verdicts[0].code == "UNHEALTHY"
