"""Tests what `run` says when its command has ended: the report, and why the command failed."""

import os
import re
import signal
import time

from tests.cli.jobs import REAL_PROCESSES, use
from tests.double.machine import BUSY_GPM, FIRST_PID, GIB, Error, Mig, uuid_of
from tests.harness import eventually

FAST = ("--interval", "100ms")
# No poll comes during a test, so only the snapshot that `run` asks for at the end can show a cause.
SLOW = ("--interval", "1h")


def wait_for_polls(server, count=4):
    """Return once the server has published this many more readings of all that a report needs."""
    for _ in range(count):
        snapshots = server.client.watch()
        next(snapshots), next(snapshots)
        snapshots.close()


def test_the_report_covers_several_gpus_xids_neighbours_and_a_restart(
    machine, serve, start_job, socket_path
):
    options = (*REAL_PROCESSES, *FAST, "--listen", f"unix:{socket_path}", "--lease-grace", "1s")
    server = serve(*options)
    job = start_job(server.address, "--report", "--gpus", "2", "--memory", "8GiB")
    assert job.variables == [f"{uuid_of(0)},{uuid_of(1)}"]
    alone, shared = machine.gpus[:2]
    alone.utilization = shared.utilization = (90, 0)
    use(machine, alone, (job.pid, {"used": 6 * GIB}))
    use(machine, shared, (job.pid, {"sm_percent": 0}), (os.getpid(), {"sm_percent": 90}))
    machine.raise_xid(alone, 13)
    job.line_with("XID 13")
    server.fresh(), wait_for_polls(server)
    use(machine, alone, (job.pid, {"used": 2 * GIB}))
    server.stop()
    job.line_with("Reconnecting")
    server = serve(*options)
    use(machine, shared, (job.pid, {"used": 3 * GIB, "sm_percent": 0}))
    shared.utilization = (0, 0)
    machine.save()
    # The lease and the report's watch reconnect separately, within the same longest delay.
    eventually(lambda: server.fresh().gpus[0].sharing.tenants)
    wait_for_polls(server, 15)
    assert job.end() == 0
    times, first, second, xids, others = job.lines[-5:]
    assert re.fullmatch(
        r"train waited .* s and ran .* s\. About .* s of the run went unseen\.", times
    )
    pattern = r"GPU {}: peak memory {} MiB \(highest of \d+ samples.*\), 8,192 MiB leased; "
    pattern += r"mean utilization (\d+)%.*"
    assert 0 < int(re.fullmatch(pattern.format(0, "6,144"), first)[1]) <= 90
    assert re.fullmatch(pattern.format(1, "3,072"), second)
    assert xids.startswith("XIDs: XID 13 (")
    assert re.fullmatch(rf"Others on its GPUs: .* of .* \(PID {os.getpid()}\)\.", others)


def test_a_neighbours_utilization_is_not_the_jobs(machine, serve, start_job):
    use(machine, gpu := machine.gpus[0], (os.getpid(), {"sm_percent": 40}))
    server = serve(*REAL_PROCESSES, *FAST)
    with server.client.lease("2GiB", devices=0, holder="bob"):
        job = start_job(server.address, "--report", "--devices", "0", "--memory", "8GiB")
        use(machine, gpu, (os.getpid(), {"sm_percent": 40}), (job.pid, {}))
        server.fresh(), wait_for_polls(server)
        assert job.end() == 0
    assert "peak memory 1,024 MiB" in job.lines[-3]
    assert "; mean utilization 0%" in job.lines[-3]
    assert job.lines[-2:] == ["XIDs: none seen.", "Others on its GPU: bob."]


def test_use_that_cannot_be_traced_is_not_zero(machine, serve, start_job):
    server = serve(*REAL_PROCESSES, *FAST)
    job = start_job(server.address, "--report")
    assert job.variables == [uuid_of(0)]
    use(machine, machine.gpus[0], (FIRST_PID, {"used": 5 * GIB}))
    wait_for_polls(server)
    assert job.end(3) == 3
    assert job.lines[-3] == (
        "GPU 0: memory could not be traced to the job (up to 5,120 MiB used in all), leased whole; "
        "the job's utilization is unknown (40% for the whole device)."
    )
    assert "could not be traced" in job.lines[-1]


def test_the_report_covers_a_mig_device(machine, serve, start_job):
    devices = {n: Mig(uuid_of(n, "MIG"), (n + 1, 0), gpm=BUSY_GPM) for n in range(2)}
    machine.gpus[0].gpm = BUSY_GPM
    machine.gpus[0].enable_mig(devices)
    use(machine, devices[1], (os.getpid(), {"used": 9 * GIB}))
    server = serve(*REAL_PROCESSES, *FAST)
    job = start_job(server.address, "--report", "--allow-mig", "--devices", devices[0].uuid)
    use(machine, devices[0], (job.pid, {"used": 2 * GIB}))
    eventually(lambda: server.fresh().gpus[0].mig_devices[0].activity.graphics_percent)
    wait_for_polls(server)
    assert job.end() == 0
    assert job.lines[-3].startswith("GPU 0 (MIG 1g.10gb): peak memory 2,048 MiB")
    assert 0 < int(re.search(r"mean utilization (\d+)%", job.lines[-3])[1]) <= 90
    assert job.lines[-1] == "Others on its GPU: none seen."


def test_a_short_job_is_not_sampled_and_causes_no_polls(machine, serve, start_job):
    machine.count_calls()
    job = start_job(serve(*REAL_PROCESSES, *SLOW).address, "--report")
    assert job.pid
    machine.take_calls()
    time.sleep(1.2)  # A poll at the default interval would come in this time.
    assert job.end(7) == 7
    assert "the job was too short to be sampled" in job.lines[-3]
    # These are the last snapshot of one GPU or of all, and the samples after the release.
    assert machine.take_calls()["UtilizationRates"] <= 2 * len(machine.gpus)


def test_a_frozen_server_changes_neither_the_exit_nor_its_status(serve, start_job):
    server = serve(*REAL_PROCESSES, *SLOW)
    job = start_job(server.address, "--report", patch=None)
    assert job.pid
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert job.end(7) == 7
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert job.lines[1].startswith("Memory and utilization are unknown")


def test_a_failure_names_the_neighbour_who_overran(machine, serve, start_job):
    server = serve(*REAL_PROCESSES, *SLOW)
    with server.client.lease("20GiB", devices=0, holder="bob"):
        options = ("--devices", "0", "--memory", "10GiB")
        failing, succeeding, stopped = (start_job(server.address, *options) for _ in range(3))
        assert all(job.pid for job in (failing, succeeding, stopped))
        use(machine, machine.gpus[0], (os.getpid(), {"used": 72 * GIB}))
        assert failing.end(1) == 1
        assert failing.lines[-1] == (
            "train failed with status 1, perhaps because bob used 73,728 MiB of GPU 0, but leased "
            "20,480 MiB."
        )
        assert "bob" in succeeding.line_with("73,728 MiB")
        stopped.process.terminate()
        assert (succeeding.end(), stopped.wait()) == (0, 128 + signal.SIGTERM)
    assert not any("failed" in line for line in [*succeeding.lines, *stopped.lines])


def test_a_failure_names_an_xid_or_an_intruder_but_not_the_past_or_the_job_itself(
    machine, serve, start_job
):
    server = serve(*REAL_PROCESSES, *SLOW)
    server.fresh()
    machine.raise_xid(machine.gpus[2], 13)
    eventually(lambda: server.fresh().gpus[2].health.recent_xids)
    faulty, intruded = (start_job(server.address, "--devices", index) for index in "01")
    greedy = start_job(server.address, "--devices", "2", "--memory", "1GiB")
    assert all(job.pid for job in (faulty, intruded, greedy))
    use(machine, machine.gpus[2], (greedy.pid, {"used": 2 * GIB}))
    use(machine, machine.gpus[1], (os.getpid(), {}))
    assert intruded.end(1) == 1
    assert intruded.lines[-1].endswith(f"(PID {os.getpid()}) was on GPU 1, which was leased whole.")
    machine.raise_xid(machine.gpus[0], 31)
    faulty.line_with("XID 31"), greedy.line_with("2,048 MiB")
    assert (faulty.end(2), greedy.end(1)) == (2, 1)
    assert "status 2, perhaps because a leased GPU had XID 31 (" in faulty.lines[-1]
    assert not any("failed" in line for line in greedy.lines)


def test_a_failure_names_those_who_left_just_before_it(machine, serve, start_job):
    server = serve(*REAL_PROCESSES, *FAST)
    intruded = start_job(server.address, "--devices", "0")
    robbed = start_job(server.address, "--devices", "1", "--memory", "40GiB")
    crowded = start_job(server.address, "--devices", "2", "--memory", "40GiB")
    jobs, stranger = (intruded, robbed, crowded), (os.getppid(), {"used": 60 * GIB})
    own = [(job.pid, {"used": 4 * GIB}) for job in jobs]
    with server.client.lease("20GiB", devices=2, holder="bob"):
        for index, other in enumerate([stranger, stranger, (os.getpid(), {"used": 60 * GIB})]):
            use(machine, machine.gpus[index], own[index], other)
        intruded.line_with("leased whole"), crowded.line_with("bob"), wait_for_polls(server)
        for index in range(3):
            use(machine, machine.gpus[index], own[index])
    wait_for_polls(server)
    assert [job.end(1) for job in jobs] == [1, 1, 1]
    assert intruded.lines[-1].endswith(f"(PID {stranger[0]}) was on GPU 0, which was leased whole.")
    assert robbed.lines[-1].endswith(f"{stranger[0]}) used 61,440 MiB of GPU 1 without a lease.")
    assert crowded.lines[-1].endswith(
        "1, perhaps because bob used 61,440 MiB of GPU 2, but leased 20,480 MiB."
    )


def test_a_fault_without_an_xid_is_in_the_report_and_the_failure(machine, serve, start_job):
    server = serve(*REAL_PROCESSES, *FAST)
    job = start_job(server.address, "--report", "--devices", "1")
    assert job.pid
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    job.line_with("GPU_LOST")
    assert job.end(1) == 1
    assert "Faults: GPU_LOST." in job.lines
    assert job.lines[-1].endswith("perhaps because a leased GPU had a fault (GPU_LOST).")


def test_the_report_goes_on_after_the_lease_is_lost(machine, serve, start_job, socket_path):
    options = (*REAL_PROCESSES, *FAST, "--listen", f"unix:{socket_path}")
    server = serve(*options)
    job = start_job(server.address, "--report", "--devices", "0", "--memory", "60GiB")
    use(machine, machine.gpus[0], (job.pid, {"used": 10 * GIB}))
    job.process.send_signal(signal.SIGSTOP)
    try:
        server.stop()
        server = serve(*options)
        server.client.lease("60GiB", devices=0, holder="bob").__enter__()
    finally:
        job.process.send_signal(signal.SIGCONT)
    job.line_with("The lease is lost")
    use(machine, machine.gpus[0], (job.pid, {"used": 60 * GIB}), (os.getpid(), {"used": 19 * GIB}))
    wait_for_polls(server, 15)  # The report's watch reconnects separately.
    assert job.end(1) == 1
    times, memory, _xids, others, failure = job.lines[-5:]
    assert times.endswith("It lost its lease on the way.")
    assert memory.startswith("GPU 0: peak memory 61,440 MiB")
    assert others == "Others on its GPU: bob."
    assert "because it had lost its lease, and GPU 0 had only " in failure
