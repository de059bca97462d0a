"""Checks the rules about the source that no linter knows."""

import ast
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from gpustat_svc.agent.driver import schedule
from gpustat_svc.agent.driver.worker.samplers import SAMPLERS
from gpustat_svc.model.devices import IDENTITY_FIELDS, READING_FIELDS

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
    sampled = [field for group in SAMPLERS.values() for each in group for field in each.fields]
    assert sorted([*sampled, "topology"]) == sorted([*IDENTITY_FIELDS, *schedule.ALL])
    assert {field.partition(".")[0] for field in schedule.ALL} == set(READING_FIELDS)


def test_no_sampler_mixes_fields_that_are_due_at_different_times():
    for fields in (set(each.fields) for group in SAMPLERS.values() for each in group):
        assert fields <= schedule.SETTINGS or fields.isdisjoint(schedule.SETTINGS)


def test_serve_loads_nothing_that_only_clients_need():
    modules = "gpustat_svc.cli.main, gpustat_svc.cli.serve, gpustat_svc.agent.api.serve"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert {"grpc", "gpustat_client", "rich", "prompt_toolkit", "aiohttp"} & loaded == {"grpc"}
