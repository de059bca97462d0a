"""When one GPU fails, the other GPUs and all open streams keep working."""

import pytest

from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.double.machine import GIB, Error, Mig, numbered_gpu, uuid_of
from tests.harness import codes, eventually, first, is_alive, missing
from tests.sources import patches

# One thread takes over from the one that hangs, and one reports while that is slow.
SPARE_THREADS = 2


def answered(snapshot):
    return [gpu.index for gpu in snapshot.gpus if gpu.HasField("memory")]


def all_healthy(snapshot):
    return snapshot.summary.healthy_count == len(snapshot.gpus) > 0


def test_a_hung_gpu_does_not_delay_the_others_and_recovers(machine, serve):
    server = serve()
    stream = server.client.watch(interval=0.1)
    first(stream, all_healthy)
    (worker,) = server.workers
    threads = worker.num_threads()

    with machine.broken("hang", machine.gpus[1], "PowerUsage"):
        late = first(stream, lambda s: answered(s) == [0, 2, 3]).gpus[1]
        assert missing(late)["memory"] == "TIMED_OUT"
        assert (late.uuid, late.name) == (machine.gpus[1].uuid, machine.gpus[1].name)
        hung = first(stream, lambda s: codes(s.gpus[1]) == ["UNRESPONSIVE"])
        assert hung.gpus[1].health.state == pb.HEALTH_STATE_UNHEALTHY
        machine.gpus[0].celsius = 77
        machine.save()
        during = first(stream, lambda s: s.gpus[0].thermal.gpu_celsius == 77)
        assert 1 not in answered(during)
        assert not during.HasField("error")
        assert worker.num_threads() <= threads + SPARE_THREADS

    first(stream, all_healthy)
    assert server.workers == [worker]
    assert server.log.count("UNRESPONSIVE") == 1


def test_a_gpu_that_only_a_new_process_can_read_comes_back(machine, serve):
    server = serve(patch=patches.try_new_workers_quickly)
    stream = server.client.watch(interval=0.1)
    first(stream, all_healthy)
    (worker,) = server.workers
    with machine.broken("wedge", machine.gpus[1], "PowerUsage"):
        (trial,) = eventually(lambda: set(server.workers) - {worker})
        eventually(lambda: not is_alive(trial))  # The new worker is stopped, as it reads no more.
        assert is_alive(worker)
    first(stream, lambda snapshot: not all_healthy(snapshot))
    first(stream, all_healthy)
    eventually(lambda: not is_alive(worker) and len(server.workers) == 1)
    assert "NVML_" not in server.log


def test_the_answer_of_a_stalled_call_is_never_served_as_new(machine, serve):
    server = serve()
    server.fresh()
    (worker,) = server.workers
    threads = worker.num_threads()
    for round_number in range(1, 4):
        # Memory is read before power, so each stalled read holds the figure from before it.
        with machine.broken("hang", machine.gpus[2], "PowerUsage"):
            eventually(lambda: answered(server.fresh()) == [0, 1, 3])
            machine.gpus[2].memory = (80 * GIB, 0, round_number * GIB, (80 - round_number) * GIB)
        back = eventually(lambda: 2 in answered(snapshot := server.fresh()) and snapshot)
        assert back.gpus[2].memory.used_bytes == round_number * GIB
    assert worker.num_threads() <= threads + SPARE_THREADS


@pytest.mark.parametrize("slowness", ["sleep 20", "queue 20"])
def test_a_driver_that_is_slow_for_all_still_yields_full_readings(machine, serve, slowness):
    machine.gpus[3].enable_mig({n: Mig(uuid_of(n, "MIG"), (n, 0)) for n in range(3)})
    server = serve()
    server.fresh()
    machine.break_calls(slowness)
    for _ in range(2):
        snapshot = server.fresh()
        assert answered(snapshot) == [0, 1, 2, 3]
        assert all_healthy(snapshot)
        assert len(snapshot.gpus[3].mig_devices) == 3


@pytest.mark.parametrize(
    ("error", "function"),
    [
        (Error.GPU_IS_LOST, "Handle"),
        (Error.GPU_IS_LOST, "ClockInfo/1"),
        (Error.GPU_IS_LOST, "Field/82"),
        (Error.GPU_IS_LOST, "ComputeProcesses"),
        (Error.UNKNOWN, "*"),
    ],
)
def test_a_lost_gpu_stays_listed_under_its_index_and_uuid(machine, serve, error, function):
    gone = machine.gpus[1]
    server = serve()
    stream = server.client.watch(devices=gone.uuid, interval=0.1)
    first(stream, all_healthy)

    with machine.broken(error, gone, function):
        first(stream, lambda s: codes(s.gpus[0]) == ["GPU_LOST"])
        (lost,) = server.fresh(devices=gone.uuid).gpus
        assert (lost.index, lost.uuid, lost.health.state) == (
            1,
            gone.uuid,
            pb.HEALTH_STATE_UNHEALTHY,
        )
        assert not lost.HasField("memory")
        assert answered(server.fresh()) == [0, 2, 3]

    first(stream, all_healthy)


@pytest.mark.parametrize("new_worker", [False, True])
def test_indices_that_shift_expose_no_hidden_gpu(machine, serve, new_worker):
    uuids = [gpu.uuid for gpu in machine.gpus]
    server = serve(CUDA_VISIBLE_DEVICES="1,2")
    stream = server.client.watch(interval=0.1)
    first(stream, all_healthy)

    gone = machine.gpus.pop(1)  # NVML now calls the hidden GPU 3 "2".
    machine.save()
    if new_worker:
        server.workers[0].kill()

    def settled(snapshot):
        assert [(gpu.index, gpu.uuid) for gpu in snapshot.gpus] == [(1, uuids[1]), (2, uuids[2])]
        assert uuids[3] not in str(snapshot)
        return codes(snapshot.gpus[0]) == ["GPU_LOST"] and answered(snapshot) == [2]

    first(stream, settled)
    machine.gpus.insert(1, gone)
    machine.save()
    first(stream, lambda snapshot: not settled(snapshot) and all_healthy(snapshot))


def test_a_gpu_that_appears_takes_the_next_index(machine, serve):
    server = serve()
    before = [gpu.uuid for gpu in server.fresh().gpus]
    machine.gpus.insert(0, numbered_gpu(9))
    machine.save()
    after = eventually(lambda: all_healthy(snapshot := server.fresh()) and snapshot)
    assert [gpu.uuid for gpu in after.gpus] == [*before, uuid_of(9)]


def test_mig_devices_that_come_and_go_are_followed(machine, serve):
    stream = serve().client.watch(devices=0, interval=0.1)
    first(stream, lambda s: not s.gpus[0].mig_devices)
    for numbers in ([1, 2], [2, 5], []):
        machine.gpus[0].enable_mig({n: Mig(uuid_of(n, "MIG"), (n, 0)) for n in numbers})
        machine.save()
        wanted = [uuid_of(n, "MIG") for n in numbers]
        gpu = first(stream, lambda s, w=wanted: [d.uuid for d in s.gpus[0].mig_devices] == w).gpus[
            0
        ]
        assert gpu.mig_enabled
