"""Tests `gpustat-svc run`: its lease, its choice of devices, signals and exit statuses."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.double.machine import GIB, Machine, Mig, uuid_of
from tests.harness import TIMEOUT_SECONDS, Server, environment, eventually, is_alive, refused, run
from tests.launcher import COMMAND

PRINT_DEVICES = "echo $CUDA_VISIBLE_DEVICES"
# This program prints each signal that it receives, and exits with status 7 on SIGTERM.
PRINT_SIGNALS = """
import signal, sys
signals = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", flush=True)
while (number := signal.sigwait(signals)) != signal.SIGTERM:
    print(number.name, flush=True)
sys.exit(7)
"""


@pytest.fixture(scope="module")
def idle_machine(tmp_path_factory):
    """Four idle GPUs, which no test changes."""
    machine = Machine(tmp_path_factory.mktemp("run") / "machine")
    machine.save()
    return machine


@pytest.fixture(scope="module")
def server(idle_machine):
    """A server on `idle_machine`. Its host root is the real one, so that the boot IDs match."""
    options = ("--host-root", "/", "--lease-grace", "0")
    server = Server(idle_machine.directory.with_name("log"), *options, **idle_machine.environment)
    yield server
    assert server.stop() == 0
    assert "Traceback" not in server.log


@pytest.fixture
def launch(idle_machine, server):
    """Return a function that starts the installed `run`, under the command `prefix` if given."""
    processes = []

    def launch(*arguments, prefix=(), stdin=None):
        variables = environment(GPUSTAT_SERVER=server.address, **idle_machine.environment)
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*prefix, COMMAND, "run", *arguments]
        processes.append(subprocess.Popen(command, env=variables, text=True, **pipes))
        return processes[-1]

    yield launch
    for process in processes:
        process.terminate()
        process.communicate(timeout=TIMEOUT_SECONDS)
    eventually(lambda: all(gpu.sharing.idle for gpu in server.fresh().gpus))


def granted(server, *options, **variables):
    """Return the devices that `run` puts in its command's CUDA_VISIBLE_DEVICES."""
    arguments = ("run", "--server", server.address, *options, "--", "sh", "-c", PRINT_DEVICES)
    result = run(*arguments, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip().split(",")


def test_run_prints_why_it_waits_then_runs_the_command_and_releases_the_lease(server, launch):
    with server.client.lease(gpu_count=4, holder="bob"):
        command = ("sh", "-c", f"{PRINT_DEVICES}; read x; exit 42")
        process = launch("--memory", "8GiB", "--gpus", "2", *command, stdin=subprocess.PIPE)
        line = "gpustat-svc: sh is waiting, number 1 in the queue. GPUs 0-3 are in use.\n"
        assert process.stderr.readline() == line
        assert ": sh (" in server.fresh().waiters[0].holder
        no_wait = ("run", "--server", server.address, "--no-wait", "true")
        assert "NO_ROOM" in refused(*no_wait, status=125)
    assert process.stdout.readline() == f"{uuid_of(0)},{uuid_of(1)}\n"
    assert server.fresh().gpus[1].sharing.tenants[0].leased_bytes == 8 * GIB
    process.stdin.write("\n")
    process.stdin.flush()
    assert process.wait(TIMEOUT_SECONDS) == 42
    eventually(lambda: all(gpu.sharing.idle for gpu in server.fresh().gpus))


def test_run_leases_only_devices_that_the_caller_may_use(idle_machine, server, tmp_path):
    here = idle_machine.environment
    # `run` copies /proc/self/environ, so only a new process shows that the variable is replaced.
    assert granted(server, command=[COMMAND], CUDA_VISIBLE_DEVICES="2,3", **here) == [uuid_of(2)]
    assert granted(server, "--devices", "0,3", CUDA_VISIBLE_DEVICES="2,3", **here) == [uuid_of(3)]
    for value in ("", "0 1", "-1,1"):
        arguments = ("run", "--server", server.address, "--devices", "1", "true")
        assert "allows here" in refused(*arguments, status=125, CUDA_VISIBLE_DEVICES=value, **here)

    # Under Slurm a job sees only its own GPUs, and numbers them from 0.
    confined = Machine(tmp_path / "job")
    del confined.gpus[:2]
    confined.save()
    assert granted(server, **confined.environment) == [uuid_of(2)]
    assert granted(server, CUDA_VISIBLE_DEVICES="1", **confined.environment) == [uuid_of(3)]
    confined.uninstall()  # Without a driver, `run` falls back on the server's indices.
    assert granted(server, CUDA_VISIBLE_DEVICES="1", **confined.environment) == [uuid_of(1)]


def test_no_wait_waits_out_the_grace_period_and_may_get_a_mig_device(machine, serve):
    machine.gpus[0].enable_mig({0: Mig(uuid_of(1, "MIG"))})
    server = serve("--lease-grace", "2s")
    options = ("--no-wait", "--allow-mig", "--memory", "1GiB")
    assert granted(server, *options, **machine.environment) == [uuid_of(1, "MIG")]


def test_signals_reach_the_command(launch):
    process = launch("--", sys.executable, "-c", PRINT_SIGNALS)
    assert process.stdout.readline() == "ready\n"
    for number in (signal.SIGINT, signal.SIGUSR1):
        process.send_signal(number)
        assert process.stdout.readline() == f"{number.name}\n"
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 7
    assert launch("sh", "-c", "kill -PIPE $$").wait(TIMEOUT_SECONDS) == 128 + signal.SIGPIPE


def test_ctrl_c_reaches_the_command_once(launch):
    keyboard, terminal = pty.openpty()
    process = launch(
        sys.executable, "-c", PRINT_SIGNALS, stdin=terminal, prefix=["setsid", "--ctty"]
    )
    assert process.stdout.readline() == "ready\n"
    for _ in range(5):
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "SIGUSR1\n"
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 7
    os.close(keyboard), os.close(terminal)


def test_ctrl_c_ends_a_shells_loop(launch):
    keyboard, terminal = pty.openpty()
    loop = ["setsid", "--ctty", "bash", "-c", 'for i in 1 2; do "$@"; done', "-"]
    process = launch("sh", "-c", "echo started; exec sleep 20", stdin=terminal, prefix=loop)
    process.stdout.readline()
    os.write(keyboard, b"\x03")
    assert (process.wait(TIMEOUT_SECONDS), process.stdout.read()) == (-signal.SIGINT, "")
    os.close(keyboard), os.close(terminal)


def test_the_command_gets_the_callers_environment_and_its_status_is_kept(launch):
    caller = ["env", "--ignore-signal=CHLD", "-u", "LC_CTYPE", "LANG=C", "ODD=a=\udcff"]
    script = 'test "$GRPC_VERBOSITY$LC_CTYPE$ODD" = "$1" && exit 7'
    assert launch("sh", "-c", script, "-", "a=\udcff", prefix=caller).wait(TIMEOUT_SECONDS) == 7


def test_a_signal_ends_the_wait_for_a_lease(server, launch):
    with server.client.lease(gpu_count=4):
        process = launch("echo", "ran")
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(TIMEOUT_SECONDS), process.stdout.read()) == (130, "")
        eventually(lambda: not server.fresh().waiters)


def test_failures_of_run_exit_with_125_to_127(idle_machine, server, socket_path, tmp_path):
    def fails(status, *arguments):
        variables = {"GPUSTAT_SERVER": server.address, **idle_machine.environment}
        return refused("run", *arguments, status=status, **variables)

    (script := tmp_path / "script").write_text('exit "$1"')
    assert "not found" in fails(127, "no-such-program")
    assert "not executable" in fails(126, script)
    script.chmod(0o755)
    arguments = ("run", "--server", server.address, script, "7")
    assert run(*arguments, **idle_machine.environment).returncode == 7
    for content, status, words in [
        (b"\x7fELF\0", 126, "Exec format error"),
        (b"#! /gone/python -u\n", 127, "its interpreter '/gone/python' was not found."),
        (b"#!/bin/sh\r\n", 127, "Windows line endings"),
    ]:
        script.write_bytes(content)
        assert words in fails(status, script)
    assert "Missing argument" in fails(125)
    assert "not a size" in fails(125, "--memory", "8", "true")
    assert "NEVER_FITS" in fails(125, "--memory", "500GiB", "true")
    absent = fails(125, "--no-wait", "--server", f"unix:{socket_path}", "true")
    assert absent.startswith(f"Cannot reach unix:{socket_path}: No such file or directory. Start")


def test_a_nested_run_says_that_it_waits_for_its_parent(launch):
    process = launch("--gpus", "4", COMMAND, "run", "true")
    assert process.stderr.readline().endswith("started this `run` holds a lease in its way.\n")


def test_run_refuses_a_server_on_another_host(machine, serve):
    (directory := machine.directory / "proc/sys/kernel/random").mkdir(parents=True)
    (directory / "boot_id").write_text("of-another-host\n")
    assert "another host" in refused("run", "--server", serve().address, "true", status=125)


def test_a_stop_signal_reaches_descendants_even_if_their_parent_has_exited(launch):
    script = "(sleep 600 & echo $!); sleep 600 & echo $!; wait"
    process = launch("sh", "-c", script)
    jobs = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
    process.terminate()
    assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (128 + signal.SIGTERM, "")
    assert not any(map(is_alive, jobs))


def test_a_stopped_script_does_not_go_on_to_its_next_step(launch):
    # Each shell waits for the next. The subshells spread their PIDs, as a busy machine would.
    script = """
        step() {
            for _ in $(seq 10); do (:); done
            if [ $1 = 0 ]; then echo ready; exec sleep 600; fi
            step $(($1 - 1)) & wait
            echo went on
        }
        step 100
    """
    process = launch("sh", "-c", script)
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert (process.wait(TIMEOUT_SECONDS), process.stdout.read()) == (128 + signal.SIGTERM, "")


def test_a_stop_signal_reaches_a_descendant_whose_first_thread_has_ended(launch):
    program = (
        "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[60]).start();"
        "ctypes.CDLL(None).pthread_exit(0)"
    )
    process = launch("sh", "-c", '"$0" -c "$1" & echo $!; wait', sys.executable, program)
    job = psutil.Process(int(process.stdout.readline()))
    eventually(lambda: job.status() == psutil.STATUS_ZOMBIE)
    process.terminate()
    process.wait(TIMEOUT_SECONDS)
    eventually(lambda: not job.is_running() or job.num_threads() == 1)


def test_a_process_that_outlives_the_command_is_named(launch):
    process = launch("sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!")
    output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    os.kill(pid := int(output), signal.SIGKILL)
    assert process.returncode == 0
    assert errors.endswith(
        f"the lease has ended, but these are still running: sleep (PID {pid}).\n"
    )


def test_a_job_can_have_a_name_and_a_limit_on_its_wait(idle_machine, server, launch):
    variables = {"GPUSTAT_SERVER": server.address, **idle_machine.environment}
    with server.client.lease(gpu_count=4):
        launch("--name", "runs/lr=0.1", "true")
        (waiter,) = eventually(lambda: server.fresh().waiters)
        assert ": runs/lr=0.1 (" in waiter.holder
        result = run("run", "--wait-timeout", "500ms", "true", **variables)
        assert result.returncode == 125
        assert "NO_ROOM: The lease was not granted in time" in result.stderr.splitlines()[-1]
    for options, words in [
        (["--wait-timeout", "1s", "--no-wait"], "either"),
        (["--wait-timeout", "soon"], "not a duration"),
        (["--name", "x" * 101], "limit of 100"),
    ]:
        assert words in refused("run", *options, "true", status=125, **variables)


def test_on_a_terminal_run_says_which_gpus_it_got(idle_machine, server):
    screen, terminal = pty.openpty()
    command = [COMMAND, "run", "--server", server.address, "--devices", "2", "true"]
    subprocess.run(
        command, env=environment(**idle_machine.environment), stderr=terminal, check=True
    )
    assert os.read(screen, 200) == b"gpustat-svc: running on GPU 2 (NVIDIA H100 80GB HBM3).\r\n"
    os.close(screen), os.close(terminal)


def test_the_manuals_sweep_runs_each_job_on_a_gpu_of_its_own(idle_machine, server, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
    script = manual.partition("## A sweep")[2].split("```")[1].removeprefix("sh")
    (tmp_path / "train.py").write_text(
        "import os, time\n"
        "os.mkdir(name := os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(0.3); os.rmdir(name)\n"
        "print('done')"
    )
    variables = environment(GPUSTAT_SERVER=server.address, **idle_machine.environment)
    variables |= {
        "PATH": f"{Path(COMMAND).parent}:{variables['PATH']}",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    output = subprocess.check_output(["sh", "-c", script], env=variables, cwd=tmp_path, text=True)
    assert output.count("done") == 4
