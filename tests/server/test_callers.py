"""Callers that arrive in bursts, stop reading or disappear."""

import asyncio
import itertools
import signal
import subprocess
import sys

import grpc
import pytest

from gpustat_client import AsyncClient, GpuStatsError
from gpustat_svc.agent.api.serve import GRPC_OPTIONS
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.harness import TIMEOUT_SECONDS, WATCHER, channel_to, eventually, first, stalled_reader
from tests.server import patches


def first_snapshot(server):
    return next(server.client.watch())


def test_past_the_stream_limit_only_streams_are_refused(serve):
    server = serve("--max-streams", 2)
    streams = [server.client.watch() for _ in range(2)]
    for stream in streams:
        next(stream)
    with pytest.raises(GpuStatsError, match="limit of 2 streams") as caught:
        first_snapshot(server)
    assert caught.value.status == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert len(server.fresh().gpus) == 4
    streams[0].close()
    eventually(lambda: first_snapshot(server))


async def test_cancelled_streams_stop_counting_toward_the_limit(serve):
    server = serve("--max-streams", 50)
    request = pb.WatchSnapshotsRequest(interval={"nanos": 100_000_000})
    async with channel_to(server.address, grpc.aio) as channel:
        for pause in (0, 0.001, 0.01, 0.15):  # Cancel before, during and after the first write.
            calls = [GpuStatsStub(channel).WatchSnapshots(request) for _ in range(50)]
            await asyncio.sleep(pause)
            for call in calls:
                call.cancel()
    streams = []

    def fill_every_slot():
        while len(streams) < 50:
            next(stream := server.client.watch())
            streams.append(stream)
        return True

    eventually(fill_every_slot)
    assert "ERROR" not in server.log


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_dead_peers_stream_is_freed(serve, stop_signal):
    server = serve("--max-streams", 1, patch=patches.shorten_keepalive)
    command = [sys.executable, "-c", WATCHER, server.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as peer:
        try:
            assert peer.stdout.readline()
            with pytest.raises(GpuStatsError, match="limit of 1"):
                first_snapshot(server)
            peer.send_signal(stop_signal)
            eventually(lambda: first_snapshot(server))
        finally:
            peer.kill()


def test_keepalive_detects_a_silent_peer_within_20_seconds():
    timeouts = (GRPC_OPTIONS[f"grpc.{name}_timeout_ms"] for name in ("keepalive", "http2.ping"))
    assert GRPC_OPTIONS["grpc.keepalive_time_ms"] + max(timeouts) <= 20_000


def test_a_stalled_reader_delays_no_other_and_then_skips_ahead(serve):
    server = serve("--simulate")
    with stalled_reader(server.address) as stalled:
        current = [s.sequence for s in itertools.islice(server.client.watch(interval=0.1), 20)]
        delayed = []
        while not delayed or delayed[-1] < current[-1]:
            delayed.append(next(stalled).snapshot.sequence)
    assert len(delayed) < 10


async def test_a_shared_read_survives_callers_that_cancel(machine, serve):
    server = serve("--interval", "1h")
    server.fresh()
    machine.break_calls("sleep 10")
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        calls = [asyncio.create_task(client.snapshot(max_age=0)) for _ in range(20)]
        await asyncio.sleep(0.1)
        for call in calls[:-1]:
            call.cancel()
        assert (await calls[-1]).summary.healthy_count == 4


async def test_a_burst_of_calls_all_succeed(simulated):
    async with AsyncClient(simulated.address, timeout=TIMEOUT_SECONDS) as client:
        snapshots = await asyncio.gather(*(client.snapshot(fields="index") for _ in range(3000)))
    assert {len(snapshot.gpus) for snapshot in snapshots} == {8}


def test_an_unexpected_exception_is_logged_and_hidden_from_the_caller(serve):
    server = serve(patch=patches.raise_in_summary)
    server.may_log_traceback = True
    with channel_to(server.address) as channel:
        stub = GpuStatsStub(channel)
        stream = stub.WatchSnapshots(pb.WatchSnapshotsRequest(), TIMEOUT_SECONDS)
        for call in (stub.GetSnapshot.future(pb.GetSnapshotRequest(), TIMEOUT_SECONDS), stream):
            assert call.code() == grpc.StatusCode.INTERNAL
            assert "private" not in call.details()
    eventually(lambda: "KeyError: 'private'" in server.log)


def test_an_exception_in_one_streams_view_ends_only_that_stream(machine, serve):
    server = serve(patch=patches.raise_in_views_of_hot_gpus)
    server.may_log_traceback = True
    other = server.client.watch(on_disconnect=pytest.fail)
    next(other)
    with channel_to(server.address) as channel:
        request = pb.WatchSnapshotsRequest(fields=["thermal"])
        failing = GpuStatsStub(channel).WatchSnapshots(request, TIMEOUT_SECONDS)
        next(failing)
        machine.gpus[0].celsius = 95
        machine.save()
        with pytest.raises(grpc.RpcError):
            list(failing)
        assert failing.code() == grpc.StatusCode.INTERNAL
    hot = first(other, lambda snapshot: snapshot.gpus[0].thermal.gpu_celsius == 95)
    assert next(other).sequence > hot.sequence
    assert "KeyError: 'private'" in server.log
