"""Everything that has been released is still there. `make record-release` extends the records."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
import yaml
from prometheus_client import generate_latest

import gpustat_client
from gpustat_svc import testing
from gpustat_svc._base.errors import GRPC_STATUSES, Code, ConditionCode, EventCode, VerdictCode
from gpustat_svc.cli.events import node_watch
from gpustat_svc.cli.main import make_group
from gpustat_svc.cluster.controller.metrics import ControllerMetrics
from gpustat_svc.cluster.extender.protocol import make_app
from gpustat_svc.v1.snapshot_pb2 import Workload
from tests.double.machine import GIB, Error, Mig, uuid_of
from tests.harness import eventually, fetch
from tests.prerequisites import program
from tests.released.surfaces import client_surface, key_paths, metrics_surface, options_surface
from tests.sharing.kubelet import replicas

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def assert_still_offered(record_name, surface):
    path = HERE / f"{record_name}.txt"
    released = set(path.read_text().splitlines())
    assert sorted(released - surface) == [], f"These lines of {path.name} no longer hold."
    if os.environ.get("GPUSTAT_RECORD_RELEASE"):
        path.write_text("".join(f"{line}\n" for line in sorted(surface)))
    else:
        assert released


def breaking_changes(protos):
    command = [program("buf"), "breaking", protos, "--against", HERE / "protos.binpb"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stdout), result.stderr
    return result.stdout


def test_protos():
    assert breaking_changes(ROOT / "protos") == ""


def test_client_names_and_signatures():
    assert_still_offered("client", client_surface(gpustat_client) | client_surface(testing))


def test_commands_and_options():
    assert_still_offered("options", options_surface(make_group()))


def test_codes_and_their_statuses():
    codes = (*Code, *ConditionCode, *EventCode, *VerdictCode)
    names = {f"{type(code).__name__}.{code}" for code in codes}
    statuses = {f"Code.{code} has the status {status}" for code, status in GRPC_STATUSES.items()}
    own = (name for name, value in vars(node_watch).items() if name == value)
    names |= {f"events --follow {name}" for name in own}
    assert_still_offered("codes", names | statuses)


def test_chart_values():
    values = yaml.safe_load((ROOT / "deploy/helm/gpustat-svc/values.yaml").read_text())
    assert_still_offered("chart", {f"{p} is a {type(v).__name__}" for p, v in key_paths(values)})


def test_http_routes_and_their_json_keys(serve):
    url = f"http://{serve('--http', '127.0.0.1:0').http_address}"
    routes = {
        f"extender {route.method} {route.resource.canonical}"
        for route in make_app(None).router.routes()
    }
    for path in re.findall(r"/[\w/]+", json.loads(fetch(f"{url}/no-such-route")[1])["error"]):
        status, body = fetch(url + path)
        routes.add(f"serve GET {path} answers {status}")
        if body.startswith("{"):
            routes |= {f"serve GET {path} has {key}" for key, _ in key_paths(json.loads(body))}
    assert_still_offered("routes", routes)


def test_metric_names_and_labels(machine, serve, kubelet):
    """The node has a pod, a Slurm job, a lease, a MIG device, an XID, a fault, then an outage."""
    gpu, mig_parent = machine.gpus[:2]
    mig_parent.enable_mig({0: (mig := Mig(uuid_of(0, "MIG")))})
    uid = "0a1b2c3d-0000-4000-8000-000000000001"
    (machine.directory / f"var/log/pods/ml_train_{uid}").mkdir(parents=True)
    for device in (gpu, mig):
        machine.add_process(device, cgroup=f"0::/kubepods/pod{uid}/container", sm_percent=5)
        machine.add_process(device, cgroup="0::/system.slice/slurmstepd.scope/job_9")
    kubelet.advertise([gpu, mig], 4)
    kubelet.place("ml/train", *replicas(gpu, 1), *replicas(mig, 1))
    server = serve("--http", "127.0.0.1:0", "--kubelet-socket", kubelet.path, "--expect-gpus", 5)
    url = f"http://{server.http_address}/metrics"
    eventually(
        lambda: all(p.HasField("workload") for g in server.fresh().gpus for p in g.processes)
    )
    machine.raise_xid(gpu, 54)
    with server.client.lease(GIB, devices=0, owner=Workload(slurm_job_id="9")):
        eventually(lambda: server.fresh().gpus[0].health.conditions)
        surface = metrics_surface(fetch(url)[1])
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    eventually(lambda: "gpustat_driver_up 0" in fetch(url)[1])
    assert_still_offered("metrics", surface | metrics_surface(fetch(url)[1]))


def test_the_controllers_metric_names_and_labels():
    context = SimpleNamespace(
        is_synced=True,
        quota=SimpleNamespace(withheld=["b"], max_count=1),
        cache=SimpleNamespace(tainted_nodes=["a"]),
        settings=SimpleNamespace(taint_devices=True),
        unserved_kinds=[],
    )
    node = SimpleNamespace(is_failing=False, is_agent_up=True, has_agent=True)
    metrics = ControllerMetrics(SimpleNamespace(context=context, reconcilers={"a": node}))
    assert_still_offered("controller-metrics", metrics_surface(generate_latest(metrics).decode()))


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("optional int32 gpu_celsius = 1;", "", True),
        ("optional int32 gpu_celsius = 1;", "optional int32 core_celsius = 1;", True),
        ("optional int32 gpu_celsius = 1;", "optional double gpu_celsius = 1;", True),
        ("message Thermal {", "message Thermal { optional int32 board_celsius = 99;", False),
    ],
    ids=["removed", "renamed", "retyped", "added"],
)
def test_the_proto_guard_fails_on_a_break_but_not_an_addition(tmp_path, old, new, breaks):
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos")
    path = protos / "gpustat_svc/v1/snapshot.proto"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert bool(breaking_changes(protos)) == breaks


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda size, wait=True: None, False),
        (lambda size, wait=True, *, name="": None, False),
        (lambda size: None, True),
        (lambda size, wait=False: None, True),
        (lambda size, block=True: None, True),
        (lambda size, *, wait=True: None, True),
        (lambda size, name="", wait=True: None, True),
        (lambda size, wait=True, *, name: None, True),
    ],
)
def test_the_client_guard_fails_on_a_break_but_not_an_addition(changed, breaks):
    def surface(lease):
        return client_surface(SimpleNamespace(__all__=["lease"], lease=lease))

    assert bool(surface(lambda size, wait=True: None) - surface(changed)) == breaks


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        ([click.Option(["--rule"], default="a", envvar="RULE"), click.Option(["--new"])], False),
        ([click.Option(["--rules"], default="a", envvar="RULE")], True),
        ([click.Option(["--rule"], default="b", envvar="RULE")], True),
        ([click.Option(["--rule"], default="a")], True),
        ([click.Option(["--rule"], default="a", envvar="RULE"), click.Argument(["new"])], True),
    ],
)
def test_the_options_guard_fails_on_a_break_but_not_an_addition(changed, breaks):
    def surface(parameters):
        return options_surface(click.Group(commands=[click.Command("serve", params=parameters)]))

    released = surface([click.Option(["--rule"], default="a", envvar="RULE")])
    assert bool(released - surface(changed)) == breaks


@pytest.mark.parametrize("record_name", sorted(path.stem for path in HERE.glob("*.txt")))
def test_a_record_fails_when_one_of_its_lines_no_longer_holds(record_name):
    lines = (HERE / f"{record_name}.txt").read_text().splitlines()
    with pytest.raises(AssertionError, match="no longer hold"):
        assert_still_offered(record_name, {*lines[1:], "an addition"})
