"""Installs the last commit from scratch, and follows the README. It needs the package index."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.harness import TIMEOUT_SECONDS, Server, environment, eventually, first_json

pytestmark = [pytest.mark.install, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[1]


def pip(python, *arguments):
    """Run pip for another environment, which then needs none of its own, and return its output."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", python]
    return subprocess.check_output([*command, *arguments], text=True)


def oldest_dependencies(project=ROOT):
    """Return each dependency, pinned to the oldest version that pyproject.toml allows."""
    block = re.search(
        r"^dependencies = \[(.*?)^\]", (project / "pyproject.toml").read_text(), re.M | re.S
    )
    return [f"{name}=={version}" for name, version in re.findall(r'"([\w-]+)>=([\d.]+)', block[1])]


def assert_types_are_checked(python, directory):
    """Check that mypy finds a misspelled field in a user's program, and nothing else."""
    (directory / "user.py").write_text(
        "from gpustat_client import Client, Gpu\n"
        "gpu: Gpu = Client().snapshot().gpus[0]\n"
        "print(gpu.memory.free_bytes, gpu.memory.fre)\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "user.py"]
    report = subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout
    assert re.findall(r"error: (.*?)(?:;|  \[)", report) == ['"Memory" has no attribute "fre"']


@pytest.mark.parametrize("source", ["path beside the oldest dependencies", "git URL"])
def test_the_client_installs_alone(machine, simulated, tmp_path, source):
    python, project = tmp_path / "env/bin/python", ROOT / "clients/python"
    venv.create(tmp_path / "env", symlinks=True)
    requirements = [project, *oldest_dependencies(project)]
    if source == "git URL":
        requirements = [f"git+file://{ROOT}#subdirectory=clients/python"]
    pip(python, "install", "--no-compile", *requirements)

    listed = pip(python, "list", "--format=freeze")
    names = {line.partition("==")[0].replace("_", "-") for line in listed.splitlines()}
    assert names - {"typing-extensions"} == {
        *("gpustat-client", "grpcio", "protobuf", "types-grpcio", "types-protobuf")
    }
    script = (
        "from gpustat_client import *\n"
        "from gpustat_client import _local_gpus\n"
        "with Fleet(timeout=30) as fleet, Client().lease('1GiB') as lease:\n"
        "    print(len(to_rows(fleet.nodes[0].snapshot)), len(lease.uuids))\n"
        "client = Client()\n"
        "client.reclaim(client.acquire('1GiB', linger=60).token).release()\n"
        "print(len(_local_gpus.list_local_gpus().gpus))"
    )
    machine.save()
    variables = environment(GPUSTAT_SERVER=simulated.address, **machine.environment)
    outside = {"env": variables, "cwd": tmp_path, "text": True}
    assert subprocess.check_output([python, "-c", script], **outside) == "8 1\n4\n"
    assert_types_are_checked(python, tmp_path)


@pytest.mark.parametrize("source", ["wheel beside the oldest dependencies", "git URL"])
def test_the_package_installs_into_a_clean_environment_and_serves(machine, tmp_path, source):
    python = tmp_path / "env/bin/python"
    venv.create(tmp_path / "env", symlinks=True)
    if source == "git URL":
        requirements = [f"git+file://{ROOT}"]
    else:
        pip(python, "wheel", "--no-deps", "-w", tmp_path, ROOT)
        requirements = [*tmp_path.glob("*.whl"), *oldest_dependencies()]
    pip(python, "install", "--no-compile", *requirements)

    machine.save()
    command = python.with_name("gpustat-svc")
    server = Server(tmp_path / "log", command=[command], **machine.environment)
    try:
        outside = {"env": environment(GPUSTAT_SERVER=server.address), "cwd": tmp_path, "text": True}
        assert subprocess.check_output([command, "show"], **outside).count("H100") == 4
        assert len(first_json([command, "watch", "--json"], **outside)["snapshot"]["gpus"]) == 4
    finally:
        assert server.stop() == 0
    assert "Traceback" not in server.log
    assert list(tmp_path.glob("env/lib/*/site-packages/gpustat_svc/web/static/index.html"))
    assert_types_are_checked(python, tmp_path)
    assert len(list(tmp_path.glob("env/lib/*/site-packages/gpustat_*/py.typed"))) == 2


def test_the_readmes_quick_start_works_as_written(grpcurl, tmp_path):
    try:
        socket.create_server(("127.0.0.1", 50051)).close()
    except OSError:
        pytest.skip("Another program has the default port.")
    clone, log = tmp_path / "clone", tmp_path / "log"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    blocks = re.findall(r"```sh\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)
    start, commands, script = blocks[:3]
    here = {"cwd": clone, "env": environment(PYTHONUNBUFFERED="1", MAKEFLAGS=""), "text": True}

    with log.open("w") as output:
        make = subprocess.Popen(
            shlex.split(start, comments=True),
            stdout=output,
            stderr=output,
            start_new_session=True,
            **here,
        )
    try:
        eventually(lambda: make.poll() is not None or "is listening" in log.read_text(), 300)
        assert make.poll() is None, log.read_text()
        show, stream = (shlex.split(line, comments=True) for line in commands.splitlines())
        assert "healthy" in subprocess.check_output(show, timeout=TIMEOUT_SECONDS, **here)
        snapshot = first_json(stream, **here)["snapshot"]
        assert snapshot["gpus"]
        assert snapshot.get("simulated", False) == ("SIMULATED node" in log.read_text())
        with subprocess.Popen(
            ["sh", "-c", f"exec {script}"], stdout=subprocess.PIPE, **here
        ) as python:
            lines = [python.stdout.readline() for _ in range(2)]
            python.kill()
        assert all(re.match(r"\{0: \d+", line) for line in lines)
    finally:
        os.killpg(make.pid, signal.SIGINT)
        make.wait(TIMEOUT_SECONDS)
