"""Runs the recipes for Docker and Slurm in docs/jobs.md, with stand-ins for their programs."""

import csv
import subprocess
import time
from pathlib import Path

import pytest

from gpustat_svc.agent.tenants.attribution.cgroups import launcher_of
from tests.cli.jobs import use
from tests.double.machine import BOOT_TIME, GIB, Machine, uuid_of
from tests.harness import TIMEOUT_SECONDS, environment, run
from tests.launcher import COMMAND

MANUAL = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
# This shows the calling shell in the machine's /proc, as a member of $CGROUP.
ENTER_PROC = 'mkdir "$PROC/$$"; ln -s /proc/$$/stat /proc/$$/status /proc/$$/comm "$PROC/$$"\n'
ENTER_PROC += 'echo "0::$CGROUP" >"$PROC/$$/cgroup"\n'
STAND_INS = {
    "gpustat-svc": f'{ENTER_PROC}exec "{COMMAND}" "$@"',
    # The test is the engine, which starts the container elsewhere.
    "docker": 'echo "$@"; read status; exit $status',
    # Where Slurm constrains devices, a job's GPUs are numbered from 0.
    "srun": "export SLURM_JOB_ID=42 CUDA_VISIBLE_DEVICES=0,1\n"
    'CGROUP=/system.slice/slurmstepd.scope/job_42/step_0/user/task_0 exec "$@"',
    "python": f"{ENTER_PROC}echo $$ $CUDA_VISIBLE_DEVICES; read status; exit $status",
}


@pytest.fixture
def start_recipe(machine, tmp_path):
    """Starts the first script under a heading of the manual."""
    processes = []
    (directory := tmp_path / "bin").mkdir()
    (machine.directory / "proc").mkdir()
    for name, script in STAND_INS.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    def start(heading, server, view):
        script = MANUAL.partition(f"\n## {heading}\n")[2].split("```")[1].removeprefix("sh")
        variables = environment(GPUSTAT_SERVER=server.address, **view.environment)
        variables |= {"PROC": str(machine.directory / "proc"), "CGROUP": "/user.slice"}
        variables["PATH"] = f"{directory}:{variables['PATH']}"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(["sh", "-c", script], env=variables, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if not process.stdin.closed:
            process.communicate("0\n", timeout=TIMEOUT_SECONDS)


def assert_charged_once(gpu):
    """Check that the GPU has one lease of 20 GiB, within which a use of 15 GiB counts."""
    (tenant,) = gpu.sharing.tenants
    assert (tenant.leased_bytes, tenant.used_bytes) == (20 * GIB, 15 * GIB)
    usable = gpu.memory.total_bytes - gpu.memory.reserved_bytes
    assert gpu.sharing.available_bytes == usable - 20 * GIB


@pytest.mark.parametrize(
    "cgroup",
    ["0::/{}/docker-0a1b.scope", "4:memory:/system.slice/containerd.service/{}/0a1b"],
    ids=["systemd", "cgroupfs"],
)
def test_a_container_gets_only_the_leased_gpus_and_counts_within_the_lease(
    machine, serve, start_recipe, cgroup
):
    server = serve()
    recipe = start_recipe("Docker", server, machine)
    words = recipe.stdout.readline().split()
    assert words[-3:] == ["my-image", "python", "train.py"]
    # Docker reads this value as a line of CSV: https://github.com/docker/cli/blob/master/opts/gpus.go
    (fields,) = csv.reader([words[words.index("--gpus") + 1]])
    assert fields == [f"device={uuid_of(0)},{uuid_of(1)}"]
    cgroup = cgroup.format(words[words.index("--cgroup-parent") + 1])
    started = BOOT_TIME + int(time.clock_gettime(time.CLOCK_BOOTTIME)) + 1
    pid = machine.add_process(machine.gpus[0], cgroup=cgroup, started=started)
    use(machine, machine.gpus[0], (pid, {"used": 15 * GIB}))
    assert_charged_once(server.fresh().gpus[0])
    assert (recipe.communicate("7\n", timeout=TIMEOUT_SECONDS)[1], recipe.returncode) == ("", 7)


def test_a_slurm_job_gets_only_its_allocation_and_counts_within_the_lease(
    machine, serve, start_recipe, tmp_path
):
    allocation = Machine(tmp_path / "job")
    del allocation.gpus[:2]
    allocation.save()
    server = serve()
    recipe = start_recipe("Slurm", server, allocation)
    pid, devices = recipe.stdout.readline().split()
    assert devices == f"{uuid_of(2)},{uuid_of(3)}"
    use(machine, machine.gpus[2], (int(pid), {"used": 15 * GIB}))
    assert_charged_once(gpu := server.fresh().gpus[2])
    assert gpu.sharing.tenants[0].workload.slurm_job_id == "42"
    assert (recipe.communicate("7\n", timeout=TIMEOUT_SECONDS)[1], recipe.returncode) == ("", 7)


@pytest.mark.parametrize(
    ("arguments", "is_warned"),
    [
        (["run", "my-image"], True),
        (["container", "run", "my-image"], True),
        (["run", "--cgroup-parent=gpustat1.slice", "my-image"], False),
        (["ps"], False),
    ],
)
def test_a_plain_docker_run_gets_a_warning(simulated, tmp_path, arguments, is_warned):
    (docker := tmp_path / "docker").write_text("#!/bin/sh\n")
    docker.chmod(0o755)
    result = run("run", "--server", simulated.address, "--memory", "1MiB", docker, *arguments)
    assert (result.returncode, "without --cgroup-parent" in result.stderr) == (0, is_warned)


@pytest.mark.parametrize(
    ("text", "pid"),
    [
        ("0::/gpustat12.slice/docker-0a1b.scope", 12),
        ("0::/user.slice/user-1000.slice/user@1000.service/gpustat12.slice/docker-0a1b.scope", 12),
        ("2:cpu:/gpustat12.slice/0a1b\n1:name=systemd:/", 12),
        ("0::/gpustat12.slice/0a1b/gpustat34.slice/2c3d", 34),
        ("2:cpu:/gpustat12.slice/0a1b\n1:memory:/gpustat34.slice/0a1b", None),
        ("0::/system.slice/gpustat-svc.service", None),
        ("0::/mygpustat12.slice/gpustat12.slices/gpustat0.slice/gpustat.slice", None),
    ],
)
def test_the_launcher_is_the_innermost_that_the_cgroups_agree_on(text, pid):
    assert launcher_of(text) == pid
