"""Leases while the server or a client is stopped, or cannot write to its stderr."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from gpustat_client import AsyncClient, Client
from tests.capacity import patches
from tests.capacity.holders import Holders, grant_of
from tests.double.machine import GIB
from tests.harness import TIMEOUT_SECONDS, environment, eventually, fetch, free_port
from tests.launcher import COMMAND
from tests.server.patches import shorten_keepalive


def holders_of(server):
    return [t.lease_holder for t in server.fresh().gpus[0].sharing.tenants]


@contextmanager
def full_pipe():
    """Yield the two ends of a pipe that has no room left."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    try:
        yield reader, writer
    finally:
        os.close(reader), os.close(writer)


@contextmanager
def started(*command, stderr=None, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    arguments, variables = list(map(str, command)), environment(**variables)
    with subprocess.Popen(arguments, env=variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_after_a_stall_of_the_server_holders_reclaim_before_waiters_are_served(machine, serve):
    del machine.gpus[1:]
    server = serve("--lease-grace", "2s", patch=patches.notice_short_stalls)
    with Holders(server.address) as holders:
        holder = holders.granted(holder="first")
        waiter = holders.waiting(holder="second")
        server.process.send_signal(signal.SIGSTOP)
        holder.cancel()
        patches.wait_out_a_stall()
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: not holders_of(server))
        assert server.fresh().recovering
        again = holders.granted(reclaim=holder.lease, holder="first")
        eventually(lambda: not server.client.snapshot().recovering)
        assert holders_of(server) == ["first"]
        again.cancel()
        assert grant_of(waiter).uuids == holder.lease.uuids
    assert "The server was stalled" in server.log


def test_a_snapshot_shows_when_the_grace_period_ends_without_being_asked(serve):
    client = serve("--lease-grace", "2s", "--interval", "1h").client
    assert client.snapshot().recovering
    eventually(lambda: not client.snapshot().recovering)


def test_a_run_whose_grant_lapsed_while_it_was_stopped_queues_again(machine, serve):
    del machine.gpus[1:]
    server = serve("--host-root", "/", patch=shorten_keepalive)
    with Holders(server.address) as holders, ExitStack() as stack:
        first = holders.granted()
        command = (COMMAND, "run", "--server", server.address, "--name", "job", "echo", "ran")
        process = stack.enter_context(started(*command, **machine.environment))
        eventually(lambda: server.fresh().waiter_count)
        process.send_signal(signal.SIGSTOP)
        patches.wait_out_a_stall()
        first.cancel()
        eventually(lambda: "job (" in server.log)
        second = holders.granted(holder="second")
        process.send_signal(signal.SIGCONT)
        eventually(lambda: server.fresh().waiter_count)
        assert (process.poll(), holders_of(server)) == (None, ["second"])
        second.cancel()
        assert process.communicate(timeout=TIMEOUT_SECONDS)[0] == "ran\n"


@pytest.mark.parametrize("kind", ["blocking", "asyncio"])
async def test_confirming_a_late_grant_does_not_let_go_of_it(machine, serve, kind):
    del machine.gpus[1:]
    server = serve()
    with Holders(server.address) as holders:
        first = holders.granted()

        def release_after_a_while(_waiting):
            if not first.done():
                patches.wait_out_a_stall()
                first.cancel()

        arguments = {"holder": "second", "on_wait": release_after_a_while}
        if kind == "blocking":
            with server.client.lease(**arguments):
                assert holders_of(server) == ["second"]
        else:
            async with AsyncClient(server.address) as client, client.lease(**arguments):
                assert holders_of(server) == ["second"]
    events = server.client.events().events
    assert "LEASE_RECLAIMED" not in [event.code for event in events]


def test_run_reclaims_its_lease_while_its_stderr_is_full(machine, serve):
    options = ("--host-root", "/", "--listen", f"127.0.0.1:{free_port()}")
    server = serve(*options)
    command = (COMMAND, "run", "--server", server.address, "--devices", 0, "cat")
    with full_pipe() as (_, full), started(*command, stderr=full, **machine.environment) as process:
        holders = eventually(lambda: holders_of(server))
        for _ in range(2):
            server.stop()
            server = serve(*options)
            assert eventually(lambda server=server: holders_of(server)) == holders
        process.stdin.close()
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_a_log_handler_that_blocks_does_not_cost_a_program_its_lease(serve):
    options = ("--listen", f"127.0.0.1:{free_port()}")
    server = serve(*options)
    program = (
        "import sys, gpustat_client as g\nwith g.Client(sys.argv[1]).lease(devices=0): input()"
    )
    with (
        full_pipe() as (_, full),
        started(sys.executable, "-c", program, server.address, stderr=full),
    ):
        holders = eventually(lambda: holders_of(server))
        server.stop()
        server = serve(*options)
        assert eventually(lambda: holders_of(server)) == holders


def test_a_server_whose_stderr_is_full_answers_and_counts_the_lines_that_it_drops(machine):
    machine.save()
    address, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = (COMMAND, "serve", "--listen", address, "--http", http, "--lease-grace", 0)
    with (
        full_pipe() as (reader, full),
        started(*command, stderr=full, **machine.environment) as process,
        Holders(address) as holders,
    ):
        eventually(Client(address).config)
        # Each of these characters takes ten bytes in the log, so this is more than it queues.
        calls = [holders.call(1, holder="\U000e0001" * 253) for _ in range(450)]
        assert all(map(grant_of, calls))
        metrics = fetch(f"http://{http}/metrics")[1]
        dropped = int(float(metrics.split("\ngpustat_log_lines_dropped_total ")[1].split()[0]))
        assert dropped > 10

        text = bytearray()

        def read_until_the_count():
            with suppress(BlockingIOError):
                text.extend(os.read(reader, 1 << 20))
            holders.granted(1)
            return b"earlier log lines were dropped" in text

        eventually(read_until_the_count)
        for call in calls:  # Their releases fill the pipe again.
            call.cancel()
        holders.granted(GIB)
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_a_holder_can_replace_its_own_call_at_the_stream_limit(serve):
    with Holders(serve("--max-streams", 1).address) as holders:
        lease = holders.granted().lease
        assert holders.granted(reclaim=lease).lease == lease
