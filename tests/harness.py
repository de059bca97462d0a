"""Runs the real command in a process of its own, for tests and benchmarks."""

import functools
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil

from gpustat_client import Client, GpuStatsError
from gpustat_svc.v1.gpu_stats_pb2 import WatchSnapshotsRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.launcher import launch

# Generous, because tests share a few cores. The promised times are measured by `make bench`.
TIMEOUT_SECONDS = 30.0
# A peer to kill or freeze. It prints a line once it is watching the address in its argument.
WATCHER = """
import sys, gpustat_client
for _ in gpustat_client.Client(sys.argv[1]).watch(interval=3600):
    print(flush=True)
"""
HTTP = ("--http", "127.0.0.1:0")
# The default would load the system's authorities for every call.
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@functools.cache
def _state_homes():
    """A directory that is removed when this process exits."""
    return tempfile.TemporaryDirectory(prefix="gpustat-state-", ignore_cleanup_errors=True)


def environment(**changes):
    """Return this process's environment, without the variables that affect the product."""
    prefixes = ("GPUSTAT_", "CUDA_", "NVIDIA_", "GRPC_", "FORCE_COLOR", "NO_COLOR", "COLUMNS")
    prefixes += ("NODE_NAME", "KUBE", "HELM_", "STATE_DIRECTORY", "SUDO_USER", "NOTIFY_SOCKET")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    # No command may find the state of the person who runs the tests, or that of another test.
    return kept | {"XDG_STATE_HOME": tempfile.mkdtemp(dir=_state_homes().name)} | changes


def run(*arguments, command=None, **variables):
    """Run the command to its end, and return it like `subprocess.run`."""
    with tempfile.TemporaryDirectory() as directory:
        out, err = Path(directory, "out"), Path(directory, "err")
        process = launch(
            arguments, env=environment(**variables), stdout=out, stderr=err, command=command
        )
        try:
            status = process.wait(TIMEOUT_SECONDS)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, status, out.read_text(), err.read_text())


def refused(*arguments, status=2, **variables):
    """Run a command that must fail, and return its one line of error output."""
    result = run(*arguments, **variables)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("gpustat-svc: ")
    return line.removeprefix("gpustat-svc: ")


def first_json(command, **how):
    """Return the first JSON value that a command prints, and then kill the command."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, **how | {"text": True}) as process:
        try:
            output = ""
            for line in process.stdout:
                output += line
                with suppress(json.JSONDecodeError):
                    return json.loads(output)
        finally:
            process.kill()
    raise AssertionError(f"{command} printed no JSON: {output!r}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url, body=None, *, method=None, headers=None, tls=None):
    """Return the status and text of an HTTP call. `body` is sent as JSON."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | (headers or {})
    handlers = (
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=tls or _NO_TRUST),
    )
    request = urllib.request.Request(url, data, headers, method=method)
    try:
        response = urllib.request.build_opener(*handlers).open(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def channel_to(address, api=grpc, **options):
    """Return a channel with gRPC's defaults, on a connection of its own."""
    options |= {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1}
    return api.insecure_channel(address, list(options.items()))


@contextmanager
def stalled_reader(address):
    """A fast stream that is not read, with a window so small that the server's writes block."""
    small_window = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1}
    with channel_to(address, **small_window) as channel:
        request = WatchSnapshotsRequest(interval={"nanos": 100_000_000})
        call = GpuStatsStub(channel).WatchSnapshots(request)
        next(call)
        yield call


def eventually(check, timeout=TIMEOUT_SECONDS):
    """Call `check` until its result is true, and return that. A failed RPC counts as false."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        try:
            if outcome := check():
                return outcome
        except GpuStatsError as error:
            outcome = error
        assert time.monotonic() < deadline, f"Still {outcome!r} after {timeout} s."
        time.sleep(pause)
        # On a busy machine, frequent checks only delay what they wait for.
        pause = min(1.3 * pause, 0.1)


def first(snapshots, wanted):
    """Return the first of a stream's snapshots for which `wanted` is true."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for snapshot in snapshots:
        if wanted(snapshot):
            return snapshot
        assert time.monotonic() < deadline, f"Still waiting, and the latest is:\n{snapshot}"
    raise AssertionError("The stream ended.")


def codes(gpu):
    return [condition.code for condition in gpu.health.conditions]


def missing(gpu):
    """Return each missing field with its reason, such as {"memory": "DENIED"}."""
    names = {0: "", 1: "UNSUPPORTED", 2: "DENIED", 3: "FAILED", 4: "TIMED_OUT", 5: "DISABLED"}
    return {entry.field: names[entry.reason] for entry in gpu.missing}


class Server:
    """`gpustat-svc serve`, on a free loopback port unless the arguments say where."""

    def __init__(self, log_path, *arguments, command=None, patch=None, **variables):
        arguments = [str(argument) for argument in arguments]
        listens = any(argument.partition("=")[0] == "--listen" for argument in arguments)
        if not listens and "GPUSTAT_LISTEN" not in variables:
            arguments += ["--listen", "127.0.0.1:0"]
        self._log_path = log_path
        log_path.write_text("")
        self.process = launch(
            ["serve", *arguments],
            env=environment(**variables),
            stdout=log_path,
            stderr=log_path,
            cwd=log_path.parent,
            command=command,
            patch=patch,
        )
        try:
            addresses = eventually(self._listen_addresses)
        except BaseException:
            self.process.kill()
            raise
        self.addresses = [re.sub(r" \(.*TLS\)$", "", address) for address in addresses.split(", ")]
        self.address = self.addresses[0]
        self.client = Client(self.address, timeout=TIMEOUT_SECONDS)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def http_address(self):
        return re.search(r"HTTP is served on (\S+?)(\.$| \()", self.log, re.MULTILINE)[1]

    @property
    def read_only_address(self):
        return re.search(r"Read-only calls are served on (\S+?)(\.$| \()", self.log, re.M)[1]

    @property
    def workers(self):
        """The server's child processes that have not exited."""
        return [child for child in psutil.Process(self.process.pid).children() if is_alive(child)]

    def fresh(self, **selection):
        return self.client.snapshot(max_age=0, **selection)

    def sync_state(self):
        """Wait for the first reading, and until all that the server knows is in its database."""
        self.client.events()  # ListEvents does both before it answers.

    def stop(self, how=signal.SIGTERM):
        self.client.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(TIMEOUT_SECONDS)
        finally:
            self.process.kill()

    def _listen_addresses(self):
        assert self.process.poll() is None, self.log
        found = re.search(r'is listening on (.*)\.("}|$)', self.log, re.MULTILINE)
        return found and found[1]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
