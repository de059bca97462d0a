"""Tests that a command keeps its exit status when nobody reads its output."""

import os
import subprocess

import pytest

from tests.cdi.host import CdiHost
from tests.double.machine import Error
from tests.harness import TIMEOUT_SECONDS, environment
from tests.launcher import COMMAND


def status_of(*arguments, with_stderr=False, **variables):
    """Return the exit status of a command whose output goes to a pipe without a reader."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run(
            [COMMAND, *arguments],
            env=environment(**variables),
            stdout=pipe,
            stderr=pipe if with_stderr else subprocess.PIPE,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    assert not result.stderr
    return result.returncode


@pytest.mark.parametrize(("size", "status"), [("1GiB", 0), ("500GiB", 1)])
def test_fit_keeps_its_status(simulated, closed_port, size, status):
    assert status_of("fit", "--memory", size, "--server", simulated.address) == status
    many = f"{simulated.address},{closed_port}"
    assert status_of("fit", "--memory", size, "--json", "--server", many) == status


def test_show_keeps_the_status_3(closed_port, socket_path):
    assert status_of("show", "--server", f"{closed_port},unix:{socket_path}") == 3
    assert status_of("show", "--server", closed_port, with_stderr=True) == 3


def test_doctor_and_inject_keep_the_status_1(machine):
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    variables = {"GPUSTAT_HOST_ROOT": str(machine.directory), **machine.environment}
    assert status_of("doctor", **variables) == 1
    CdiHost(machine).path("/usr/bin/nvidia-cdi-hook").unlink()
    assert status_of("inject", "nvidia.com/gpu=0", "--json", **variables) == 1
