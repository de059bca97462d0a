"""What a user is told when there is no server, or one that lacks a call."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from gpustat_client import UnavailableError
from gpustat_client._endpoint import Endpoint
from gpustat_client._errors import from_rpc_error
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


def test_a_server_that_is_killed_during_a_stream_is_described_in_plain_words(serve):
    server, errors = serve(), []

    def fail(error):
        errors.append(str(error))
        raise error

    with closing(server.client.watch(on_disconnect=fail)) as snapshots:
        next(snapshots)
        server.process.kill()
        with pytest.raises(UnavailableError):
            list(snapshots)
    assert errors == [f"Cannot reach {server.address}: The server closed the connection."]


# These are gRPC's words 20 s and 40 s after a server has frozen.
@pytest.mark.parametrize(
    "details",
    [
        "Stream removed (ping timeout)",
        "failed to connect to all addresses; last error: UNAVAILABLE: ipv4:127.0.0.1:1: "
        "connection attempt timed out before receiving SETTINGS frame",
    ],
)
def test_a_frozen_server_is_described_in_plain_words(details):
    failure = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None, details)
    assert str(from_rpc_error(failure, Endpoint("127.0.0.1:1", None))) == (
        "Cannot reach 127.0.0.1:1: The server does not answer. "
        "It may be frozen, or the network may be down."
    )
