"""Runs tests/test_hardware.py as `make test-gpu` does, but on the double and the stand-ins.

This finds mistakes in those tests before a real GPU does. It proves nothing about a real driver.
"""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.double.machine import BUSY_GPM, FIRST_PID, GIB, Error, Mig, Process, memory, uuid_of
from tests.rehearsal import stand_ins

pytestmark = pytest.mark.timeout(300)  # Each of these tests waits for many others.

ROOT = Path(__file__).parents[2]
# Each case of the CUDA test starts a server, so only one machine gets them all.
ONE_CUDA_CASE = ("-k", "not cuda_rule or uuid:.12")


def run_hardware_tests(tmp_path, variables, *arguments):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/test_hardware.py", *arguments]
    command += ["-p", "no:cacheprovider", f"--basetemp={tmp_path / 'temporary'}"]
    # The hardware tests need no shared fixture and few plugins, and the rest take seconds to load.
    command += ["--noconftest", "--disable-plugin-autoload", "-p", "xdist", "-p", "timeout"]
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(command, cwd=ROOT, env=kept | variables, capture_output=True, text=True)


def rehearse(tmp_path, machine, variables, *arguments):
    """Return the message of each hardware test that failed or was skipped, by the test's name."""
    machine.save()
    report = tmp_path / "report.xml"
    options = ("-p", "tests.rehearsal.plugin", f"--junitxml={report}")
    result = run_hardware_tests(tmp_path, variables, *options, *arguments)
    print(result.stdout, result.stderr)  # Shown if the test failed.
    cases = list(ElementTree.parse(report).iter("testcase"))
    messages = {case.get("name"): problem.get("message") for case in cases for problem in case}
    assert result.returncode == bool(messages)  # It is 5 if no test was selected.
    return messages


def make_busy_h100s(machine):
    for gpu in machine.gpus:
        gpu.gpm, gpu.utilization, gpu.memory = BUSY_GPM, (90, 40), memory(used=GIB)
        machine.add_process(gpu, sm_percent=90)


def test_every_hardware_test_passes_on_h100s_with_gpm(tmp_path, machine):
    make_busy_h100s(machine)
    machine.gpus[0].nvlinks = (1,) * 16 + (2, 2)  # Two links are asleep.
    assert rehearse(tmp_path, machine, stand_ins.install(machine)) == {}


def test_the_hardware_tests_pass_in_a_container_on_a_node_with_mixed_gpus(tmp_path, machine):
    a100, with_mig, without_mig_devices, geforce = machine.gpus
    for gpu in machine.gpus:
        gpu.nvlinks = gpu.fabric = Error.NOT_SUPPORTED
    machine.link_between = lambda first, second: 10 if first // 2 == second // 2 else 50
    a100.name, a100.compute_capability = "NVIDIA A100 80GB PCIe", (8, 0)
    a100.processes = [Process(FIRST_PID)]  # This is a host's PID, which /proc here does not have.
    with_mig.gpm = without_mig_devices.gpm = BUSY_GPM
    with_mig.enable_mig({n: Mig(uuid_of(n, "MIG"), (n + 1, 0), gpm=BUSY_GPM) for n in range(2)})
    without_mig_devices.enable_mig({})
    geforce.name, geforce.compute_capability = "NVIDIA GeForce RTX 5090", (12, 0)
    geforce.mig_mode = geforce.ecc_corrected = geforce.ecc_uncorrected = Error.NOT_SUPPORTED
    geforce.fan, geforce.throttle_mask = 30, 0x401  # nvidia-smi has no tag for the higher bit.
    assert rehearse(tmp_path, machine, stand_ins.install(machine), *ONE_CUDA_CASE) == {}


def test_the_topology_test_passes_on_one_gpu_without_a_numa_node(tmp_path, machine):
    del machine.gpus[1:]
    machine.gpus[0].numa_nodes = ()
    assert rehearse(tmp_path, machine, stand_ins.install(machine), "-k", "topology") == {}


def test_each_hardware_test_fails_if_the_driver_disagrees_with_the_stand_ins(tmp_path, machine):
    make_busy_h100s(machine)
    variables = stand_ins.install(machine)
    first, second, *_ = machine.gpus
    first.celsius += 10
    first.nvlinks = (0,) + (1,) * 17
    first.gpm = None
    machine.link_between = lambda _first, _second: 30
    first.uuid, second.uuid = second.uuid, first.uuid
    messages = rehearse(tmp_path, machine, variables, *ONE_CUDA_CASE)
    evidence = {
        "test_a_snapshot_agrees_with_nvidia_smi": "thermal.gpu_celsius",
        "test_every_reading_works_or_is_unsupported_or_denied": "71 == 72",
        "test_activity_is_there_from_hopper_on_and_agrees_with_utilization": "'UNSUPPORTED' in",
        "test_the_topology_agrees_with_nvidia_smi": "LINK_KIND_HOST_BRIDGE",
        "test_the_cuda_rule_agrees_with_cuda[{uuid:.12}]": first.uuid,
    }
    assert messages.keys() == evidence.keys()
    for name, words in evidence.items():
        assert words in messages[name]


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "nvidia-smi is not installed"), ("echo No driver; exit 9", "failed: No driver")],
)
def test_without_a_driver_the_hardware_tests_stop_and_say_why(tmp_path, script, cause):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    result = run_hardware_tests(tmp_path, {"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert cause in result.stdout
