"""Checks the rules about the source that no linter knows."""

import ast
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from gpustat_svc.agent.driver import table
from gpustat_svc.agent.snapshots.projection import unknown_field
from gpustat_svc.model.devices import IDENTITY_FIELDS, READING_FIELDS
from gpustat_svc.v1.snapshot_pb2 import Gpu

ROOT = Path(__file__).parent.parent


def test_no_two_public_classes_share_a_name():
    # The API's messages are found in their type stubs. The kubelet's names are not ours to choose.
    paths = [*ROOT.glob("gpustat_svc/v1/*_pb2.pyi"), *ROOT.glob("clients/python/**/*.py")]
    paths += ROOT.glob("gpustat_svc/**/*.py")
    files_by_name = defaultdict(list)
    for path in paths:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files_by_name[node.name].append(str(path.relative_to(ROOT)))
    assert {"Gpu", "Client", "Pipeline"} <= files_by_name.keys()
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}


def test_each_field_that_comes_from_the_driver_has_exactly_one_sampler():
    sampled = [field for sampler in table.SAMPLERS.values() for field in sampler.fields]
    assert len(sampled) == len(set(sampled))
    for name in (*IDENTITY_FIELDS, *READING_FIELDS):
        message = Gpu.DESCRIPTOR.fields_by_name[name].message_type
        parts = {f"{name}.{part.name}" for part in message.fields} if message else {name}
        assert name in sampled or parts <= set(sampled)
    assert not any(map(unknown_field, sampled))


def loaded_by(script):
    """Return the modules that a script loads, and whatever else it prints."""
    command = [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


def test_the_worker_has_each_sampler_of_the_table_and_loads_no_protobuf():
    worker = "gpustat_svc.agent.driver.worker"
    script = f"import {worker}.main, {worker}.probe as probe"
    loaded = loaded_by(script)
    assert loaded_by(f"{script}; print(*probe.SAMPLERS)") - loaded == {"driver", *table.SAMPLERS}
    assert {"pynvml", "google.protobuf", "asyncio"} & loaded == {"pynvml"}


def test_serve_loads_nothing_that_only_clients_need():
    modules = "gpustat_svc.cli.main, gpustat_svc.cli.serve, gpustat_svc.agent.api.serve"
    loaded = loaded_by(f"import {modules}")
    assert {"grpc", "gpustat_client", "rich", "prompt_toolkit", "aiohttp"} & loaded == {"grpc"}
