"""`--listen-read-only`, whose callers can take nothing from the node's users."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpustat_client import Client, GpuStatsError
from tests.double.machine import GIB, memory
from tests.harness import TIMEOUT_SECONDS, channel_to, free_port, refused

READ_ONLY = ("--listen-read-only", "127.0.0.1:0")


def visitor(server):
    return Client(server.read_only_address, timeout=TIMEOUT_SECONDS)


def test_every_call_but_a_lease_is_served(serve):
    server = serve(*READ_ONLY)
    with visitor(server) as client, server.client.lease(holder="local", devices=0):
        assert client.snapshot().gpus[0].sharing.tenants[0].lease_holder == "local"
        assert len(next(client.watch()).gpus) == 4
        assert client.find_fit(gpu_count=3).fits
        assert client.events().events[0].code == "LEASE_GRANTED"
        assert client.config().server.listen_addresses == [server.address]
        with pytest.raises(GpuStatsError, match="read-only") as caught, client.lease():
            pass
    assert (caught.value.status, caught.value.code) == (
        grpc.StatusCode.PERMISSION_DENIED,
        "READ_ONLY",
    )
    with channel_to(server.read_only_address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == check.SERVING


def test_callers_cause_no_reading_beyond_the_polls(serve):
    server = serve(*READ_ONLY, "--interval", "0.5")
    with visitor(server) as client, ThreadPoolExecutor() as pool:
        calls = (client.find_fit, lambda: client.snapshot(max_age=0))
        jobs = [pool.submit(lambda call=call: [call() for _ in range(3)]) for call in calls]
        first, *_, last = itertools.islice(client.watch(interval=0.1), 6)
        assert all(job.result() for job in jobs)
    seconds = (last.sample_time.ToNanoseconds() - first.sample_time.ToNanoseconds()) / 1e9
    assert last.sequence - first.sequence <= seconds / 0.5 + 1


def test_a_local_fast_stream_gives_callers_no_more_samples(machine, serve):
    machine.count_calls()
    server = serve(*READ_ONLY, "--interval", "0.5")
    fast = server.client.watch(fields="utilization.gpu_percent", interval=0.1)
    next(fast)
    with visitor(server) as client:
        client.snapshot(max_age=0)
        machine.take_calls()
        began = time.monotonic()
        for _ in range(3):
            client.snapshot(max_age=0)
    most = (time.monotonic() - began) / 0.5 + 1
    assert 3 <= machine.take_calls()["ComputeMode"] / len(machine.gpus) <= most


def test_max_age_still_holds_for_fields_that_are_seldom_sampled(machine, serve):
    with visitor(serve(*READ_ONLY, "--interval", "0.2")) as client:
        client.snapshot()
        machine.gpus[0].ecc_corrected = 7
        for gpu in machine.gpus:
            gpu.memory = memory(used=70 * GIB)
        machine.save()
        assert not client.find_fit("20GiB").fits
        assert client.snapshot(max_age=0).gpus[0].errors.ecc_corrected_count == 7


def test_fit_does_not_wait_for_a_distant_poll(serve):
    with visitor(serve(*READ_ONLY, "--interval", "3s")) as client:
        # At the second poll, the fields that are sampled every 10 s are older than the interval.
        stream = client.watch()
        *_, polled = itertools.islice(stream, 2)
        assert client.find_fit().fits
        assert client.snapshot().sequence == polled.sequence


def test_callers_leave_streams_for_leases(serve):
    server = serve(*READ_ONLY, "--max-streams", 2)
    with visitor(server) as client:
        next(stream := client.watch())
        with pytest.raises(GpuStatsError, match="no read-only ones"):
            next(client.watch())
        with server.client.lease() as lease:
            assert lease.held
        stream.close()


def test_one_address_cannot_be_both(socket_path):
    for address in (f"unix:{socket_path}", f"127.0.0.1:{free_port()}"):
        line = refused("serve", "--simulate", "--listen", address, "--listen-read-only", address)
        assert line == f"Cannot listen on {address}: Address already in use."
