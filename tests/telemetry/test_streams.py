"""Which snapshots a stream gets. Only the last three tests use a real server and clock."""

import asyncio
import itertools
import logging

from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.snapshots.publication import MAX_CACHE_ENTRIES, Publication
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.snapshots.state_logger import StateLogger
from gpustat_svc.agent.snapshots.stream import Stream, StreamOptions
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.gpu_stats_pb2 import WatchSnapshotsResponse
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, HEALTH_STATE_UNHEALTHY, Gpu, Snapshot
from tests.harness import first
from tests.node_faults import SXID, kernel_log, node_codes, raise_sxid


def readings(count, period=1.0, change=lambda tick, gpus: None, header=lambda tick: {}):
    """Publications of two GPUs, numbered from 0."""
    previous = None
    for tick in range(count):
        gpus = [Gpu(index=index, health={"state": HEALTH_STATE_HEALTHY}) for index in range(2)]
        change(tick, gpus)
        jitter = 0.2 * period * (-1) ** tick
        freshness = Freshness(tick * period + jitter, {}, is_poll=True)
        previous = Publication(Snapshot(sequence=tick, **header(tick)), gpus, freshness, previous)
        yield previous


async def waiting(stream):
    """The number of the snapshot that is waiting to be sent, if any."""
    task = asyncio.ensure_future(stream.next())
    await asyncio.sleep(0)
    return (
        None
        if task.cancel()
        else WatchSnapshotsResponse.FromString(task.result()).snapshot.sequence
    )


async def sent(query, options, publications, period=1.0):
    stream = Stream(query, options, next(publications))
    numbers = [await waiting(stream)]
    for publication in publications:
        stream.offer(publication, period / 2)
        numbers.append(await waiting(stream))
    return [number for number in numbers if number is not None]


async def test_the_interval_is_kept_on_average_despite_jitter():
    assert await sent(Query(), StreamOptions(1.0), readings(5)) == [0, 1, 2, 3, 4]
    assert await sent(Query(), StreamOptions(3.0), readings(10)) == [0, 3, 6, 9]
    assert len(await sent(Query(), StreamOptions(1.5), readings(301))) == 201


async def test_a_change_of_health_is_sent_at_once_to_the_streams_that_list_the_gpu():
    def make_unhealthy(tick, gpus):
        if 2 <= tick < 4:
            gpus[1].health.state = HEALTH_STATE_UNHEALTHY

    for query, wanted in [
        (Query(), [0, 2, 4]),
        (Query(healthy_only=True), [0, 2, 4]),
        (Query(devices=("0",)), [0]),
    ]:
        assert await sent(query, StreamOptions(60.0), readings(6, change=make_unhealthy)) == wanted


def lose_gpus_in_an_outage(tick):
    """Return a header whose fault begins at tick 2, changes at 4, and ends at 6."""
    fault = {"code": "GPU_MISSING", "message": f"{tick // 2} missing.", "remedy": "Reboot."}
    return {"error": {"code": "PAUSED"}, "conditions": [fault] if 2 <= tick < 6 else []}


async def test_a_change_of_the_nodes_faults_is_sent_at_once_to_every_stream():
    for query in (Query(), Query(fields=("memory",)), Query(model="no such model")):
        for changes_only in (False, True):
            publications = readings(8, header=lose_gpus_in_an_outage)
            assert await sent(query, StreamOptions(60, changes_only), publications) == [0, 2, 4, 6]


def test_each_change_of_the_nodes_faults_is_logged_once(caplog):
    logger = StateLogger(GpuFiltering())
    with caplog.at_level(logging.INFO):
        for publication in readings(8, header=lose_gpus_in_an_outage):
            logger.record(publication)
    assert [(r.levelname, r.message) for r in caplog.records if "GPU_MISSING" in r.message] == [
        ("ERROR", "The node has a fault. GPU_MISSING: 1 missing. Reboot."),
        ("ERROR", "The node has a fault. GPU_MISSING: 2 missing. Reboot."),
        ("INFO", "The node's fault GPU_MISSING has ended."),
    ]


async def test_changes_only_sends_changes_of_the_selected_fields_and_a_heartbeat():
    def warm(tick, gpus):
        gpus[0].thermal.gpu_celsius = tick
        gpus[0].memory.used_bytes = 1 if tick >= 5 else 0

    query, options = Query(fields=("memory",)), StreamOptions(1.0, changes_only=True)
    assert await sent(query, options, readings(70, change=warm)) == [0, 5, 35, 65]


async def test_a_stream_that_is_not_read_holds_only_the_latest():
    publications = readings(50)
    stream = Stream(Query(), StreamOptions(1.0), next(publications))
    for publication in publications:
        stream.offer(publication, 0.5)
    assert [await waiting(stream), await waiting(stream)] == [49, None]


def test_equal_queries_share_their_bytes_and_the_views_kept_are_bounded():
    publication = next(readings(1))
    view = publication.view(Query(fields=("memory",)))
    assert publication.view(Query(fields=("memory",))) is view
    for size in range(MAX_CACHE_ENTRIES):
        publication.view(Query(fields=(f"field{size}",)))
    assert publication.view(Query(fields=("memory",))) is not view


def test_a_stream_speeds_the_poller_up(serve):
    stream = serve("--interval", "1h").client.watch(interval=0.1)
    times = [snapshot.sample_time.ToNanoseconds() for snapshot in itertools.islice(stream, 5)]
    assert times == sorted(set(times))


def test_changes_only_skips_readings_that_change_nothing(machine, serve):
    server = serve()
    stream = server.client.watch(interval=0.1, changes_only=True, fields="thermal")
    next(stream)
    machine.gpus[0].milliwatts += 1000
    machine.save()
    for _ in range(5):
        server.fresh()
    machine.gpus[0].celsius = 61
    machine.save()
    assert next(stream).gpus[0].thermal.gpu_celsius == 61


def test_a_fatal_sxid_does_not_wait_for_a_poll(machine, serve):
    server = serve("--interval", "1h", *kernel_log(machine))
    stream = server.client.watch(fields="memory", devices=0)
    assert node_codes(next(stream)) == []
    raise_sxid(machine)
    assert node_codes(first(stream, node_codes)) == [SXID]
    server.fresh()
    server.stop()
    assert server.log.count(f"The node has a fault. {SXID}: ") == 1
