"""Idle connections, and a server that starts without its standard descriptors."""

import socket
import subprocess
from contextlib import ExitStack

import pytest

from gpustat_client import Client
from tests.harness import HTTP, TIMEOUT_SECONDS, environment, eventually, fetch
from tests.launcher import COMMAND
from tests.pki import Pki
from tests.server import patches

# The limit is hard, so that the server cannot raise it.
WITH_200_DESCRIPTORS = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "-", COMMAND]


def connect(stack, address, count=1):
    host, _, port = address.rpartition(":")
    target = (host, int(port))
    return [
        stack.enter_context(socket.create_connection(target, TIMEOUT_SECONDS)) for _ in range(count)
    ]


def wait_until_closed(connection):
    while connection.recv(1 << 16):
        pass


@pytest.mark.parametrize("with_tls", [False, True], ids=["plain", "TLS"])
def test_idle_http_connections_give_way_to_new_ones(serve, tmp_path, with_tls):
    pki = Pki(tmp_path / "pki")
    server = serve(*HTTP, *pki.mutual * with_tls, command=WITH_200_DESCRIPTORS)
    with ExitStack() as stack:
        oldest, *_others = connect(stack, server.http_address, 220)
        assert oldest.recv(1) == b""
        with Client(server.address, tls=pki.client if with_tls else None) as client:
            assert len(client.snapshot().gpus) == 4
        assert with_tls or fetch(f"http://{server.http_address}/health")[0] == 200


def test_the_log_says_why_grpc_connections_fail_and_http_still_works(serve):
    server = serve(*HTTP, command=WITH_200_DESCRIPTORS)
    server.fresh()
    with ExitStack() as stack:
        connect(stack, server.address, 220)
        eventually(lambda: "Nearly all file descriptors are in use" in server.log)
        assert fetch(f"http://{server.http_address}/health")[0] == 200
        assert len(server.fresh().gpus) == 4
    with Client(server.address) as client:
        eventually(client.snapshot)


def test_connections_without_calls_are_closed_but_streams_are_not(serve):
    server = serve(*HTTP, patch=patches.shorten_idle_timeouts)
    server.fresh()
    stream = server.client.watch(interval=0.1, on_disconnect=pytest.fail)
    next(stream)
    with ExitStack() as stack:
        silent = connect(stack, server.address) + connect(stack, server.http_address, 2)
        silent[-1].sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        for connection in silent:
            wait_until_closed(connection)
    latest = server.fresh().sequence
    assert any(snapshot.sequence > latest for snapshot in stream)


@pytest.mark.parametrize("redirection", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_server_with_a_closed_standard_descriptor_exits_cleanly(
    machine, socket_path, redirection
):
    machine.save()
    command = ["sh", "-c", f'exec "$@" {redirection}', "-", COMMAND, "serve"]
    variables = environment(GPUSTAT_LISTEN=f"unix:{socket_path}", **machine.environment)
    with subprocess.Popen(command, env=variables) as process:
        try:
            with Client(f"unix:{socket_path}") as client:
                eventually(client.snapshot)
        finally:
            process.terminate()
    assert process.returncode == 0
