"""How the server starts, listens and stops."""

import json
import signal
import socket
import stat

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpustat_client import Client
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.harness import (
    TIMEOUT_SECONDS,
    channel_to,
    eventually,
    first,
    is_alive,
    refused,
    stalled_reader,
)


def test_it_serves_on_tcp_and_unix_sockets_at_once(serve, socket_path):
    socket_path = socket_path.with_name("50% off?#é.sock")
    server = serve("--listen", "localhost:0", "--listen", f"unix:{socket_path}")
    assert stat.S_IMODE(socket_path.stat().st_mode) == 0o660
    for address in (*server.addresses, f"unix://{socket_path}"):
        with Client(address) as client:
            assert client.config().server.listen_addresses == server.addresses


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_a_second_server_is_refused_and_harms_nothing(serve, socket_path, kind):
    server = serve("--listen", "127.0.0.1:0" if kind == "tcp" else f"unix:{socket_path}")
    spare = socket_path.with_name("spare.sock")
    line = refused("serve", "--simulate", "--listen", f"unix:{spare}", "--listen", server.address)
    assert line == f"Cannot listen on {server.address}: Address already in use."
    assert not spare.exists()
    assert not server.fresh().simulated


def test_a_port_bound_with_so_reuseport_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        assert "already in use" in refused("serve", "--simulate", "--listen", address)


def test_an_unusable_socket_path_is_refused_with_the_cause(socket_path):
    socket_path.write_text("precious")
    assert "is not a socket" in refused("serve", "--listen", f"unix:{socket_path}")
    assert socket_path.read_text() == "precious"
    assert "No such file" in refused("serve", "--listen", f"unix:{socket_path.parent}/no/s.sock")


def test_sigkill_leaves_no_worker_and_the_stale_socket_is_taken_over(machine, serve, socket_path):
    server = serve("--listen", f"unix:{socket_path}")
    server.fresh()
    (worker,) = server.workers
    worker.suspend()  # A suspended worker cannot notice the loss and exit by itself.
    server.stop(signal.SIGKILL)
    eventually(lambda: not is_alive(worker))
    assert socket_path.exists()
    assert len(serve("--listen", f"unix:{socket_path}").fresh().gpus) == 4


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGTERM, signal.SIGINT], ids=lambda stop_signal: stop_signal.name
)
def test_it_stops_cleanly_with_streams_and_a_hung_gpu(machine, serve, socket_path, stop_signal):
    server = serve("--listen", f"unix:{socket_path}")
    with channel_to(server.address) as channel, stalled_reader(server.address):
        request = pb.WatchSnapshotsRequest(interval={"seconds": 60})
        streams = [
            GpuStatsStub(channel).WatchSnapshots(request, TIMEOUT_SECONDS) for _ in range(50)
        ]
        checks = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), TIMEOUT_SECONDS
        )
        assert next(checks).status == health_pb2.HealthCheckResponse.SERVING
        for stream in streams:
            next(stream)
        machine.break_calls("wedge", machine.gpus[0])
        machine.break_calls("wedge", function="Shutdown")
        first(server.client.watch(), lambda s: s.gpus[0].health.conditions)
        workers = server.workers

        assert server.stop(stop_signal) == 0
        assert next(checks).status == health_pb2.HealthCheckResponse.NOT_SERVING
        for stream in streams:
            with pytest.raises(grpc.RpcError):
                list(stream)
            assert ("gpustat-code", "SHUTTING_DOWN") in stream.trailing_metadata()
    assert not any(map(is_alive, workers))
    assert list(socket_path.parent.iterdir()) == []
    assert server.log.endswith(f"Stopping on {stop_signal.name}.\n")


def test_it_stops_cleanly_while_a_call_waits_for_the_first_reading(machine, serve):
    machine.break_calls("wedge", function="Init")
    server = serve()
    with channel_to(server.address) as channel:
        call = GpuStatsStub(channel).GetSnapshot.future(pb.GetSnapshotRequest(), TIMEOUT_SECONDS)
        grpc.channel_ready_future(channel).result(TIMEOUT_SECONDS)
        workers = eventually(lambda: server.workers)
        assert server.stop() == 0
        assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert not any(map(is_alive, workers))


def test_the_json_log_records_each_change_once(machine, serve):
    server = serve("--log-format", "json", CUDA_VISIBLE_DEVICES='0,"\x1b')
    for mask in (0, 0x20, 0x20, 0x20, 0, 0):
        machine.gpus[0].throttle_mask = mask
        machine.save()
        server.fresh()
    records = [json.loads(line) for line in server.log.splitlines()]
    assert {tuple(record) for record in records} == {("time", "level", "message")}
    assert [r["level"] for r in records if r["message"].startswith("GPU 0")] == ["warning", "info"]


def test_systemd_is_told_once_the_server_listens(serve, socket_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(socket_path))
        systemd.settimeout(TIMEOUT_SECONDS)
        serve(NOTIFY_SOCKET=str(socket_path))
        assert systemd.recv(100) == b"READY=1"
