"""Tests what `run` waits for, for how long, and what it says meanwhile."""

import signal
import subprocess
import time
from pathlib import Path

import pytest

from gpustat_client._lease import TRUST_GRANT_FOR_SECONDS
from gpustat_svc.cli.run.queue_progress import describe_causes
from gpustat_svc.v1.capacity_pb2 import Verdict
from gpustat_svc.v1.snapshot_pb2 import Condition
from tests.cli import patches
from tests.double.machine import GIB, Error, Machine, uuid_of
from tests.harness import TIMEOUT_SECONDS, codes, environment, eventually, refused, run
from tests.launcher import COMMAND
from tests.pki import Pki

PAUSE_LINE = "train is waiting for the driver, which is paused for maintenance (PAUSED)."


def test_a_sweep_loses_no_job_to_a_pause_or_a_restart(machine, serve, socket_path, tmp_path):
    pause, out, err = (tmp_path / name for name in ("pause", "out", "err"))
    options = ("--listen", f"unix:{socket_path}", "--pause-file", pause)
    server = serve(*options)
    variables = environment(GPUSTAT_SERVER=server.address, **machine.environment)
    variables["PATH"] = f"{Path(COMMAND).parent}:{variables['PATH']}"
    script = "seq 20 | xargs -P 3 -I{} gpustat-svc run -- sh -c 'sleep 0.1; echo {}' >out 2>err"
    out.touch(), err.touch()
    with subprocess.Popen(["sh", "-c", script], env=variables, cwd=tmp_path) as sweep:
        try:
            eventually(out.read_text)
            pause.touch()
            eventually(lambda: "waiting for the driver" in err.read_text())
        finally:
            pause.unlink(missing_ok=True)
        eventually(lambda: len(out.read_text().split()) >= 8)
        server.stop()
        try:
            eventually(lambda: "waiting for the server" in err.read_text())
        finally:
            serve(*options)
        assert sweep.wait(3 * TIMEOUT_SECONDS) == 0, err.read_text()
    assert sorted(map(int, out.read_text().split())) == list(range(1, 21))


def test_a_pause_is_named_once_and_only_a_limit_or_a_signal_ends_the_wait(
    machine, serve, start_job, tmp_path
):
    (pause := tmp_path / "pause").touch()
    server = serve("--pause-file", pause)
    patient = start_job(server.address, patch=patches.give_up_on_an_absent_server_soon)
    signalled = start_job(server.address)
    limited = start_job(server.address, "--wait-timeout", "1500ms")
    assert limited.wait() == 125
    assert limited.lines[-1].startswith("PAUSED: Gave up after ")
    no_wait = refused("run", "--server", server.address, "--no-wait", "true", status=125)
    assert no_wait == "PAUSED: The driver is paused for maintenance."
    signalled.line_with("waiting")
    signalled.process.terminate()
    assert (signalled.wait(), signalled.output) == (128 + signal.SIGTERM, "")
    pause.unlink()
    assert patient.end() == 0
    assert [line for line in patient.lines if "starting" not in line] == [PAUSE_LINE]


@pytest.mark.parametrize(
    ("fault", "function", "words"),
    [
        (Error.DRIVER_NOT_LOADED, "Init", "is not loaded"),
        ("crash", "Init", "WORKER_DIED"),
        ("hang", "Init", "is starting"),
    ],
)
def test_the_callers_gpus_are_read_after_the_outage(
    machine, serve, start_job, tmp_path, fault, function, words
):
    confined = Machine(tmp_path / "job")
    del confined.gpus[:2]
    for view in (machine, confined):
        view.break_calls(fault, function=function)
    job = start_job(serve().address, CUDA_VISIBLE_DEVICES="1", **confined.environment)
    assert job.line_with(words).startswith("train is waiting for the driver")
    confined.repair(), machine.repair()
    assert job.variables == [uuid_of(3)]


@pytest.mark.parametrize("fault", [Error.GPU_IS_LOST, Error.UNKNOWN])
@pytest.mark.parametrize("options", [("--gpus", "2"), ("--devices", "1")])
def test_a_lost_gpu_is_named_and_waited_for(machine, serve, start_job, fault, options):
    del machine.gpus[2:]
    (server := serve()).fresh()
    with machine.broken(fault, machine.gpus[1]):
        eventually(lambda: codes(server.fresh().gpus[1]) == ["GPU_LOST"])
        job = start_job(server.address, *options)
        job.line_with("GPU 1 is unhealthy (GPU_LOST).")
    assert uuid_of(1) in job.variables[0]


def test_a_slurm_job_gets_its_own_repaired_gpu_and_never_another(
    machine, serve, start_job, tmp_path
):
    (server := serve()).fresh()
    confined = Machine(tmp_path / "job")
    del confined.gpus[:2]
    slurm = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0,1", **confined.environment}
    confined.break_calls(Error.GPU_IS_LOST, confined.gpus[1])
    for index in (0, 3):
        machine.break_calls(Error.GPU_IS_LOST, machine.gpus[index])
    with server.client.lease(devices=2):
        job = start_job(server.address, **slurm)
        job.line_with("GPUs 0,3 are unhealthy (GPU_LOST)")
        machine.repair(), machine.break_calls(Error.GPU_IS_LOST, machine.gpus[3])
        job.line_with("so it asks again"), job.line_with("GPU 3 is unhealthy (GPU_LOST)")
        assert not job.output
        confined.repair(), machine.repair()
        assert job.variables == [uuid_of(3)]


def test_a_stall_and_a_slow_driver_are_waited_for(machine, serve, start_job):
    del machine.gpus[1:]
    server = serve()
    server.fresh()
    with machine.broken("hang", function="MemoryInfo_v2"):
        job = start_job(server.address)
        job.line_with("has stalled")
    assert job.end() == 0
    # The grant now takes longer than any call that `run` limits.
    machine.break_calls("sleep 1500", function="MemoryInfo_v2")
    assert start_job(server.address, patch=patches.shorten_calls).end() == 0


def test_the_limit_covers_a_driver_that_hangs_only_for_the_caller(serve, start_job, tmp_path):
    (server := serve()).fresh()
    confined = Machine(tmp_path / "job")
    with confined.broken("hang", function="Init"):
        options, short = ("--wait-timeout", "1s"), patches.shorten_calls
        job = start_job(server.address, *options, patch=short, **confined.environment)
        assert job.wait() == 125
    assert job.lines[-1].startswith("NVML_UNRESPONSIVE: Gave up after ")


def test_an_absent_server_is_waited_for_within_a_limit(serve, start_job, socket_path, silent_port):
    address, soon = f"unix:{socket_path}", patches.give_up_on_an_absent_server_soon
    patient = start_job(address, "--wait-timeout", "1m", patch=soon)
    limited = start_job(silent_port, "--wait-timeout", "500ms", patch=patches.shorten_calls)
    default = start_job(address, patch=soon)
    assert (default.wait(), limited.wait()) == (125, 125)
    waiting, failure = default.lines
    assert waiting.startswith(f"train is waiting for the server. Cannot reach {address}")
    assert failure.startswith("Gave up after ")
    assert limited.lines[-1].endswith("did not answer in time.")
    serve("--listen", address)
    assert patient.end() == 0


def test_errors_that_waiting_cannot_mend_end_the_wait(machine, serve, tmp_path):
    pki, other = Pki(tmp_path / "pki"), Pki(tmp_path / "other")
    secure, plain = serve(*pki.mutual), serve("--listen-read-only", "127.0.0.1:0")
    client = ("--tls-ca", pki.ca, "--tls-cert", pki.client.cert, "--tls-key", pki.client.key)
    plain.fresh()
    assert run("run", "--server", secure.address, *client, "true").returncode == 0
    for options, words in [
        ([secure.address], "Cannot reach"),
        ([secure.address, "--tls-ca", pki.ca], "Cannot reach"),
        ([secure.address, "--tls-ca", other.ca], "Cannot reach"),
        ([plain.address, *client], "does not use TLS"),
        ([plain.read_only_address], "READ_ONLY"),
        ([plain.address, "--devices", "9"], "DEVICE_NOT_FOUND"),
    ]:
        arguments = ("run", "--wait-timeout", "1h", "--server", *options, "true")
        assert words in refused(*arguments, status=125, **machine.environment)


def test_a_waiters_line_has_its_name_a_cordons_reason_and_a_pause(
    machine, serve, start_job, tmp_path
):
    server = serve("--pause-file", pause := tmp_path / "pause")
    server.sync_state()
    run("cordon", "3", "--reason", "new fan", SUDO_USER="ann", **machine.environment)
    eventually(lambda: codes(server.fresh().gpus[3]) == ["CORDONED"])
    with server.client.lease(gpu_count=3, holder="bob"):
        job = start_job(server.address, name="lr=0.1")
        start = "lr=0.1 is waiting, number 1 in the queue."
        causes = "GPUs 0-2 are in use. GPU 3 is cordoned by ann: new fan."
        assert job.line_with("waiting") == f"{start} {causes}"
        pause.touch()
        assert job.line_with("driver") == f"{start} The driver is paused for maintenance (PAUSED)."
        pause.unlink()
    assert job.end() == 0


def verdict(index, code, kind="GPU", **details):
    return Verdict(uuid=uuid_of(index, kind), index=index, code=code, **details)


@pytest.mark.parametrize(
    ("verdicts", "words"),
    [
        (
            [verdict(0, "TOO_SMALL"), verdict(1, "BUSY", message="GPU 1 is in use by ann.")],
            "GPU 1 is in use by ann.",
        ),
        (
            [verdict(index, "BUSY", available_bytes=index * GIB) for index in (0, 2, 3)],
            "GPUs 0,2-3 are in use, with at most 3,072 MiB available.",
        ),
        (
            [verdict(0, "MIG_ENABLED"), *[verdict(0, "QUEUED", "MIG")] * 2],
            "MIG devices of GPU 0 are kept for an earlier waiter.",
        ),
        ([verdict(7, "UNHEALTHY")], "GPU 7 is unhealthy (XID_79)."),
        (
            [verdict(*each) for each in enumerate(["NEW", "FILTERED", "NO_READING", "BUSY"])],
            "GPU 0 is unavailable (NEW). GPU 1 is filtered out. GPU 2 is unreadable. "
            "`gpustat-svc fit` lists the rest.",
        ),
    ],
)
def test_devices_with_the_same_cause_share_a_sentence(verdicts, words):
    assert describe_causes(verdicts, {7: [Condition(code="XID_79")]}) == words


def test_a_stopped_waiter_queues_again_if_its_gpu_has_failed(machine, serve, start_job):
    server = serve()
    with server.client.lease(devices=1):
        with server.client.lease(devices=0):
            job = start_job(server.address, "--devices", "0,1")
            job.line_with("waiting")
            job.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: "train" in str(server.fresh().gpus[0].sharing))
            machine.raise_xid(machine.gpus[0], 79)
            eventually(lambda: "XID_79" in codes(server.fresh().gpus[0]))
            time.sleep(TRUST_GRANT_FOR_SECONDS)
        finally:
            job.process.send_signal(signal.SIGCONT)
        job.line_with("GPU 0 is unhealthy (XID_79).")
        assert not job.output
    assert job.variables == [uuid_of(1)]
