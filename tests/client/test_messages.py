"""What a user is told when there is no server, or one that lacks a call."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.harness import refused


@pytest.fixture
def old_server():
    """The address of a gRPC server that has none of the calls."""
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


@pytest.mark.parametrize("command", ["show", "events"])
def test_without_a_server_the_error_says_what_to_do(command, closed_port, socket_path):
    for address in (closed_port, f"unix:{socket_path}"):
        line = refused(command, "--server", address, status=3)
        assert line.startswith(f"Cannot reach {address}: ")
        assert line.endswith(". Start `gpustat-svc serve` there, or check the address.")


@pytest.mark.parametrize("command", ["show", "events"])
def test_a_call_that_the_server_lacks_asks_for_an_upgrade(command, old_server):
    assert refused(command, "--server", old_server, status=3) == (
        f"The server at {old_server} is too old for this call. Upgrade gpustat-svc there."
    )
