"""A real Prometheus evaluates the queries of the dashboard, the manual and other tools."""

import json
import re

import pytest

from tests.double.machine import BUSY_GPM, GIB, Mig, uuid_of
from tests.extender.control_plane import CHART
from tests.harness import HTTP, eventually
from tests.prometheus import running
from tests.sharing.kubelet import replicas
from tests.sharing.pods import UID, run_pod

MANUAL = (CHART.parents[2] / "docs/http.md").read_text()
USAGE = 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{container!=""}[1m]'
# The job `renamed` scrapes as dcgm-exporter's chart does, with the target's own pod labels.
CONSUMERS = [
    f"avg(avg_over_time({USAGE})) by (container, pod, namespace)",
    f"max(max_over_time({USAGE})) by (container, pod, namespace)",
    'avg(avg_over_time(DCGM_FI_DEV_DEC_UTIL{container!=""}[1m]))'
    " by (container, pod, namespace, device, modelName, UUID)",
    'DCGM_FI_DEV_GPU_UTIL{exported_namespace!="",exported_pod!="",exported_container!=""}',
    'avg(DCGM_FI_DEV_GPU_UTIL{pod=~"train-.*"})',
    'sum(DCGM_FI_DEV_GPU_UTIL{exported_namespace="ml"})',
    *(
        f'DCGM_FI_{name}{{instance=~".+", gpu=~"0"}}'
        for name in ("DEV_GPU_TEMP", "DEV_POWER_USAGE", "DEV_SM_CLOCK", "PROF_PIPE_TENSOR_ACTIVE")
    ),
]


@pytest.fixture
def server(machine, serve, kubelet):
    """GPUs 0 and 3 have one pod each, GPU 1 is time-sliced, and GPU 2 has MIG. GPU 3 has no GPM."""
    whole, shared, parent, old = machine.gpus
    parent.enable_mig({0: (mig := Mig(uuid_of(0, "MIG"), gpm=BUSY_GPM))})
    whole.gpm = shared.gpm = parent.gpm = BUSY_GPM
    kubelet.allocatable["nvidia.com/gpu"] = [whole.uuid, old.uuid, mig.uuid]
    kubelet.advertise([shared], 4, "nvidia.com/gpu.shared")
    for pod, id_ in {"train-0": whole.uuid, "infer-0": mig.uuid, "old-0": old.uuid}.items():
        kubelet.place(f"ml/{pod}", id_)
    for pod, id_ in zip(("busy", "idle"), replicas(shared, 2), strict=True):
        kubelet.place(f"ml/{pod}", id_, resource="nvidia.com/gpu.shared")
    run_pod(machine, shared, "busy", UID, GIB, sm_percent=30)
    return serve(*HTTP, "--kubelet-socket", kubelet.path, NODE_NAME="node1")


@pytest.fixture
def query(server, prometheus, tmp_path):
    """A function that returns the series of an expression, as pairs of labels and value."""
    target = {"targets": [server.http_address], "labels": {"pod": "agent", "namespace": "gpu"}}
    renamed = target | {"labels": target["labels"] | {"container": "agent", "instance": "other"}}
    jobs = [
        {"job_name": "gpu", "static_configs": [{"targets": target["targets"]}]},
        {"job_name": "renamed", "static_configs": [renamed]},
    ]
    (tmp_path / "rules.yml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    with running(prometheus, tmp_path, jobs, "rules.yml") as query:
        yield query


def test_every_query_gives_series_and_pods_are_on_the_right_ones(query):
    dashboard = json.loads((CHART / "dashboard.json").read_text())
    lines = (panel for panel in dashboard["panels"] if panel["type"] == "timeseries")
    panels = [target["expr"] for panel in lines for target in panel["targets"]]
    documented = re.findall(r"^\| [^|]+ \| `(sum.+)` \|$", MANUAL, re.MULTILINE)
    assert len(panels) > 14 > len(documented) > 2
    for expression in (
        *(text.replace("$node", "node1") for text in panels),
        *CONSUMERS,
        *documented,
    ):
        eventually(lambda expression=expression: query(expression) or print(expression))

    def by(expression, *names):
        series = query(expression.replace("{}", '{job="gpu"}')) or ()
        return {tuple(labels.get(name, "") for name in names): value for labels, value in series}

    expected = {
        ("0", "train-0", "main", ""): 0.9,
        ("1", "", "", ""): 0.9,
        ("2", "infer-0", "main", ""): 0.9,
        ("3", "old-0", "main", "utilization"): 0.4,
    }
    names = ("gpu", "pod", "container", "source")
    eventually(lambda: by("DCGM_FI_PROF_GR_ENGINE_ACTIVE{}", *names) == expected)
    assert by("sum(DCGM_FI_DEV_POWER_USAGE{})") == {(): 1000}
    assert by('gpustat_tenant_sm_percent{job="gpu", gpu="1"}', "pod") == {
        ("busy",): 30,
        ("idle",): 0,
    }
    assert by("gpustat_user_used_bytes{}", "user") == {("1000",): GIB}
