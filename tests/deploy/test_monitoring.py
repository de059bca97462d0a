"""A real Prometheus scrapes agents and the controller as the chart's PodMonitors say."""

import json
import re

import pytest
import yaml

from tests.deploy.chart import OWN_SECRETS, render
from tests.double.machine import Error
from tests.extender.control_plane import CHART
from tests.harness import HTTP, eventually, free_port
from tests.prometheus import running
from tests.sharing.kubelet import replicas

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
NODE_VARIABLE = DASHBOARD["templating"]["list"][1]


def scrape_config(monitor, addresses):
    """Return what the Prometheus Operator makes of a PodMonitor, for a pod's address on each node.

    The Operator gives each target its pod's labels, and then applies the monitor's relabelings.
    """
    name, (endpoint,) = monitor["metadata"]["name"], monitor["spec"]["podMetricsEndpoints"]
    own = {"namespace": "gpu", "pod": name, "container": "main"}
    return {
        "job_name": name,
        "honor_labels": endpoint["honorLabels"],
        "static_configs": [
            {"targets": [address], "labels": own | {"__meta_kubernetes_pod_node_name": node}}
            for node, address in addresses.items()
        ],
        "relabel_configs": [
            {key.replace("Label", "_label"): value for key, value in step.items()}
            for step in endpoint.get("relabelings", ())
        ],
    }


@pytest.mark.xdist_group("control plane")
@pytest.mark.timeout(180)
def test_the_fleet_as_the_dashboard_and_the_alerts_see_it(cluster, prometheus, tmp_path):
    """Three nodes have two GPUs each. A fourth has an agent that never starts."""
    nodes = one, two, three = [cluster.add_node(2, 4, agent=False) for _ in range(3)]
    cluster.add_node(agent=False)
    for number, node in enumerate(nodes):
        for gpu in node.machine.gpus:
            gpu.uuid = f"{gpu.uuid[:-4]}{number}{gpu.uuid[-3:]}"
        node.kubelet.advertise(node.machine.gpus, 4)
    one.machine.gpus[0].utilization = two.machine.gpus[0].utilization = (0, 0)
    one.kubelet.place("ml/idle", *replicas(one.machine.gpus[0], 1))
    one.kubelet.place("ml/busy", *replicas(one.machine.gpus[1], 4))
    two.machine.gpus[1].throttle_mask = 0x20
    for node in nodes:
        node.machine.save()
        node.start_agent(*HTTP, *["--expect-gpus=3"] * (node is two), NODE_NAME=node.name)
    two.raise_xid()
    controller = f"127.0.0.1:{free_port()}"
    cluster.start_controller(f"--http={controller}", "--taint-nodes", "--taint-devices")

    values = "--set=metrics.enabled=true,metrics.operator=true,controller.enabled=true"
    objects = render(OWN_SECRETS, values)
    agents = {node.name: node.agent.http_address for node in nodes}
    jobs = [
        scrape_config(objects["PodMonitor", "gpustat"], agents),
        scrape_config(objects["PodMonitor", "gpustat-controller"], {"master": controller}),
    ]
    (rules := tmp_path / "rules.yml").write_text(
        yaml.safe_dump(objects["PrometheusRule", "gpustat"]["spec"])
    )
    query = cluster.enter_context(running(prometheus, tmp_path, jobs, rules))

    def rows(expression, *names):
        return {tuple(labels.get(n) for n in names) for labels, _value in query(expression) or ()}

    def table(title, *names):
        return rows(PANELS[title]["targets"][0]["expr"], *names)

    def stat(title):
        results = (query(target["expr"]) or () for target in PANELS[title]["targets"])
        return [value for result in results for _labels, value in result]

    eventually(lambda: stat("GPUs by health") == [4, 1, 1, 0])
    faults = {("node2", "0", "XID_79"), ("node2", "1", "THERMAL_SLOWDOWN")}
    faults.add(("node2", "node", "GPU_MISSING"))
    assert table("Current faults", "node", "gpu", "code") == faults
    assert (None,) not in table("Current faults", "remedy")
    assert (stat("Nodes with a fault"), stat("Drivers unreadable")) == ([1], [0])
    eventually(lambda: table("Which nodes are down", "node") == {("node4",)})

    # Only a GPU that one pod has to itself has a pod's labels.
    holders = {("ml", "busy", "main"), (None, None, None)}
    eventually(lambda: rows("DCGM_FI_DEV_GPU_UTIL", "namespace", "pod", "container") == holders)
    idle = {("node1", "0", "ml", "idle")}
    assert table("Which GPUs are allocated but idle", "node", "gpu", "namespace", "pod") == idle
    assert stat("Allocated but idle") == [1]

    three.agent.stop()
    eventually(lambda: stat("GPUs by health") == [2, 1, 1, 2])
    assert table("Which nodes are down", "node") == {("node3",), ("node4",)}
    assert stat("Nodes down") == [2]
    alerts = {("GpuAgentDown", "node3"), ("GpuAgentDown", "node4")}
    alerts |= {(name, "node2") for name in ("GpuUnhealthy", "GpuDegraded", "GpuNodeFault")}
    eventually(lambda: rows("ALERTS", "alertname", "node") == alerts)
    assert rows("ALERTS", "namespace", "pod", "instance") == {("gpu", None, None)}

    choices = NODE_VARIABLE["query"].removeprefix("query_result").replace("$__range", "6h")
    assert rows(choices, "node") == {("(none)",), ("node1",), ("node2",), ("node3",)}
    lines = PANELS["Temperature"]["targets"][0]["expr"]
    assert query(lines.replace("$node", NODE_VARIABLE["current"]["value"])) == []
    assert rows(lines.replace("$node", "node1"), "node", "gpu") == {("node1", "0"), ("node1", "1")}

    # Only one node in four may be tainted, and the second already is.
    one.raise_xid()
    eventually(lambda: rows('ALERTS{alertname="GpuNodeTaintWithheld"}', "node") == {("node1",)})
    for name in set(re.findall(r"\bgpustat_controller_\w+\b(?!:)", rules.read_text())):
        assert query(name), name

    one.machine.break_calls(Error.DRIVER_NOT_LOADED)
    eventually(lambda: (stat("Drivers unreadable"), stat("GPUs by health")) == ([1], [0, 1, 2, 3]))


def test_the_fleet_comes_first_in_explicit_colours_and_lines_need_a_node():
    rows = [index for index, panel in enumerate(DASHBOARD["panels"]) if panel["type"] == "row"]
    for index, panel in enumerate(DASHBOARD["panels"]):
        for target in panel.get("targets", ()):
            assert ("$node" in target["expr"]) == (index > rows[1]), panel["title"]
            assert (panel["type"] == "timeseries") == (index > rows[1]), panel["title"]
        if panel["type"] == "stat" and "thresholds" not in panel["fieldConfig"]["defaults"]:
            coloured = {rule["matcher"]["options"] for rule in panel["fieldConfig"]["overrides"]}
            assert coloured == {target["legendFormat"] for target in panel["targets"]}


def test_the_dashboard_and_the_alert_agree_on_which_nodes_are_down():
    rules = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
    (alert,) = (rule["expr"] for rule in rules if rule.get("alert") == "GpuAgentDown")
    cause = re.sub(r"#.*|\s", "", alert.partition("or ALERTS")[0])
    for title in ("Nodes down", "Which nodes are down", "GPUs by health"):
        assert f"{cause})" in PANELS[title]["targets"][-1]["expr"].replace(" ", "")
