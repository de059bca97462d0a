"""Tests the options, output and exit statuses of the commands that query a server."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import gpustat_svc
from gpustat_svc._base.quantities import parse_size
from gpustat_svc.cli import values
from gpustat_svc.cli.main import COMMANDS, main
from tests.harness import TIMEOUT_SECONDS, environment, refused, run
from tests.launcher import COMMAND


@pytest.fixture
def usage_error(monkeypatch, capsys):
    """Return a function like `refused` that calls the entry point in this process."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    # If bad usage is ever accepted, the command must not use the default port.
    for name in ("GPUSTAT_SERVER", "GPUSTAT_LISTEN"):
        monkeypatch.setenv(name, "127.0.0.1:0")

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["gpustat-svc", *arguments])
        with pytest.raises(SystemExit) as raised:
            main()
        stdout, stderr = capsys.readouterr()
        assert (raised.value.code, stdout) == (2, ""), stderr
        (line,) = stderr.splitlines()
        assert line.startswith("gpustat-svc: ")
        return line

    return call


def start(*arguments):
    """Start the installed command with pipes for its output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([COMMAND, *arguments], env=environment(), text=True, **pipes)


def test_version_option_prints_the_version():
    assert run("--version").stdout == f"gpustat-svc {gpustat_svc.__version__}\n"


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        (["--devices", "2,0", "--devices", "5"], [0, 2, 5]),
        (["--min-free", "70gi"], [4, 5]),
        (["--devices", "0 4", "--max-utilization", "0"], [4]),
        (["--devices", "5,6", "--healthy"], [5]),
    ],
)
def test_filter_options_select_gpus(simulated, options, indices):
    shown = run("show", "--json", *options, GPUSTAT_SERVER=simulated.address).stdout
    assert [gpu["index"] for gpu in json.loads(shown)["snapshot"]["gpus"]] == indices
    assert shown.count("\n") == 1


def test_a_filter_that_matches_nothing_exits_with_status_0(simulated):
    shown = run("show", "--server", simulated.address, "--min-free", "1TB")
    assert (shown.returncode, shown.stdout.splitlines()[-1]) == (0, "No GPU matches.")
    assert "SIMULATED" in shown.stdout


def test_serve_reads_options_from_the_environment(serve, socket_path):
    server = serve(
        GPUSTAT_LISTEN=f"127.0.0.1:0 unix:{socket_path}",
        GPUSTAT_INTERVAL="250ms",
        GPUSTAT_SIMULATE="1",
    )
    config = json.loads(run("config", "--json", "--server", server.addresses[1]).stdout)["server"]
    assert (config["poll_interval"], config["simulated"]) == ("0.250s", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shwo"], "No such command 'shwo'"),
        (["show", "--bogus"], "--bogus"),
        (["show", "--min-free", "8"], "'8' is not a size with a unit"),
        (["show", "--max-utilization", "101"], "--max-utilization"),
        (["show", "--devices", ""], "names no device"),
        (["show", "--server", "node\x1b"], r"'node\x1b' is not an address"),
        (["show", "--tls-cert", "absent.pem"], "go together"),
        (["show", "--tls-ca", "absent\n.pem"], r"Cannot read absent\n.pem"),
        (["watch", "--interval", "soon"], "'soon' is not a duration"),
        (["serve", "--interval", "10ms"], "not between 0.1s and 3600s"),
        (["serve", "--listen", "50051"], "Write host:port"),
        (["serve", "--listen", "unix:" + "x" * 108], "too long"),
        (["serve", "--visibility-rule", "strict"], "'lenient', 'cuda'"),
        (["serve", "--host-root", "absent"], "'absent' is not a directory"),
        (["serve", "--fatal-xids", "79;48"], "--fatal-xids"),
        (["serve", "--pause-file", ""], "The path is empty"),
        (["serve", "--simulate", "--pause-file", "p"], "has no effect with --simulate"),
    ],
)
def test_bad_usage_prints_one_line_and_exits_with_status_2(usage_error, arguments, message):
    assert message in usage_error(*arguments)


def test_the_error_for_a_bad_environment_variable_names_it():
    assert "GPUSTAT_INTERVAL" in refused("serve", GPUSTAT_INTERVAL="fast")


@pytest.mark.parametrize("command", ["show", "watch"])
def test_an_unknown_device_is_bad_input(simulated, command):
    assert "'9' names no" in refused(command, "--server", simulated.address, "--devices", "9")


@pytest.mark.parametrize("command", ["show", "watch", "config"])
def test_an_unreachable_server_exits_with_status_3(socket_path, command):
    line = refused(command, "--server", f"unix:{socket_path}", status=3)
    assert line.startswith(f"Cannot reach unix:{socket_path}: ")


def test_watch_json_continues_after_a_server_restart(serve, socket_path):
    server = serve("--listen", f"unix:{socket_path}")
    with start("watch", "--json", "--interval", "1h", "--server", server.address) as watch:
        try:
            before = json.loads(watch.stdout.readline())["snapshot"]
            server.stop()
            assert watch.stderr.readline().startswith("gpustat-svc: reconnecting.")
            serve("--listen", server.address)
            after = json.loads(watch.stdout.readline())["snapshot"]
        finally:
            watch.send_signal(signal.SIGINT)
        assert (watch.wait(TIMEOUT_SECONDS), watch.stderr.read()) == (0, "")
    assert before["server_start_time"] < after["server_start_time"]


@pytest.mark.parametrize("options", [["--json"], []], ids=["json", "tables"])
def test_watch_exits_silently_when_its_pipe_closes(simulated, options):
    with start("watch", *options, "--interval", "0.1", "--server", simulated.address) as watch:
        assert "\x1b" not in watch.stdout.readline()
        watch.stdout.close()
        assert (watch.wait(TIMEOUT_SECONDS), watch.stderr.read()) == (0, "")


def test_a_full_disk_is_reported_in_one_line(simulated):
    with Path("/dev/full").open("w") as full:
        command = [COMMAND, "show", "--server", simulated.address]
        result = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, timeout=TIMEOUT_SECONDS
        )
    assert result.stderr == b"gpustat-svc: Cannot write the output: No space left on device.\n"
    assert result.returncode == 2


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("8GiB", 8 << 30),
        ("8gi", 8 << 30),
        ("8GB", 8 * 10**9),
        ("8000 MIB", 8000 << 20),
        (".5Ti", 1 << 39),
    ],
)
def test_sizes_are_parsed(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize(
    "text", ["", "8", "8G", "-1GiB", "1e3MiB", "nanGiB", "\u0668GiB", "9999999TiB"]
)
def test_invalid_sizes_are_rejected(text):
    with pytest.raises(ValueError, match=r"not a size|too large"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"), [("100ms", 0.1), ("2s", 2), ("1.5", 1.5), ("2m", 120)]
)
def test_durations_are_parsed(text, seconds):
    assert values.interval(text) == seconds


def test_watch_obeys_sigterm_as_the_first_process_of_a_container(simulated):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("This user cannot make a PID namespace.")
    command = [*unshare, COMMAND, "watch", "--json", "--interval=1h", "--server", simulated.address]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            psutil.Process(parent.pid).children()[0].terminate()
            assert parent.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        finally:
            parent.kill()


def test_help_lists_each_command_once_under_a_reader_and_that_readers_page():
    output = run("--help").stdout
    assert sorted(
        re.findall(r"(?m)^  ([a-z-]+)  +[A-Z].*\.$", output.partition("exit.")[2])
    ) == sorted(COMMANDS)
    pages = re.findall(r"\((docs/\S+)\):\n", output)
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    assert [f"]({page})" in readme for page in pages] == [True] * 4
