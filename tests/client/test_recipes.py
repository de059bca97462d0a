"""The recipes for notebooks and Go stubs, run from the text of the manual."""

import mmap
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.double.machine import GIB, Process, memory
from tests.harness import eventually
from tests.prerequisites import program

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/clients.md").read_text() + (ROOT / "docs/jobs.md").read_text()
BLOCKS = re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("size", ['"8GiB"', "None"])
def test_the_notebooks_cell_can_be_run_again(machine, start, monkeypatch, size):
    (cell,) = [block.replace('"8GiB"', size) for block in BLOCKS if "globals()" in block]
    server, (gpu,), notebook = start(), machine.gpus, {}
    monkeypatch.setattr(os, "environ", dict(os.environ, GPUSTAT_SERVER=server.address))

    def charges():
        sharing = server.fresh().gpus[0].sharing
        return [tenant.used_bytes for tenant in sharing.tenants], sharing.unattributed_bytes

    exec(cell, notebook)
    first = notebook["lease"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == gpu.uuid
    gpu.processes, gpu.memory = [Process(os.getpid(), 6 * GIB)], memory(used=6 * GIB)
    machine.save()
    exec(cell, notebook)
    assert notebook["lease"] is first
    eventually(lambda: charges() == ([6 * GIB], 0))

    first.release()
    exec(cell, notebook)  # The kernel still has its memory, which must not be in its own way.
    assert (notebook["lease"].held, charges()) == (True, ([6 * GIB], 0))
    notebook["lease"].release()


@pytest.mark.parametrize(
    ("variable", "has_cuda", "last"),
    [({}, False, 1), ({}, True, 0), ({"CUDA_VISIBLE_DEVICES": "0,3"}, False, 3)],
)
def test_a_notebook_may_change_its_gpu_until_it_loads_cuda(
    machine, serve, monkeypatch, tmp_path, variable, has_cuda, last
):
    (cell,) = [block for block in BLOCKS if "globals()" in block]
    server, notebook = serve(), {}
    variables = os.environ | machine.environment | variable | {"GPUSTAT_SERVER": server.address}
    monkeypatch.setattr(os, "environ", variables)
    exec(cell, notebook)
    notebook["lease"].release()
    (library := tmp_path / ("libcuda.so.1" if has_cuda else "libother.so.1")).write_text("ELF")
    # Packing prefers the fullest GPU that is allowed.
    with (
        library.open("r+b") as file,
        mmap.mmap(file.fileno(), 0),
        server.client.lease(GIB, devices=3 if variable else 1),
        server.client.lease(2 * GIB, devices=2 if variable else 1),
    ):
        exec(cell, notebook)
    notebook["lease"].release()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == machine.gpus[last].uuid


def test_the_command_for_go_stubs_works_as_written(tmp_path):
    (command,) = [shlex.split(block) for block in BLOCKS if block.startswith("buf generate")]
    program("protoc-gen-go")
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    subprocess.run([program(command[0]), *command[1:]], cwd=tmp_path, check=True)
    output = tmp_path / "build/go/gpustat_svc/v1"
    assert len(list(output.iterdir())) == len(list(ROOT.glob("protos/gpustat_svc/v1/*.proto")))
    assert "\npackage gpustat_svcv1\n" in (output / "snapshot.pb.go").read_text()
