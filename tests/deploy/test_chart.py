"""What the chart renders. These tests need helm, but no API server."""

import json

import pytest
import yaml

from tests.deploy.chart import NO_HOST_ACCESS, VALUE_SETS, helm, pod_spec, render
from tests.extender.control_plane import CHART, WITH_SCHEDULER

# Most of a rendering's time goes to generating four RSA keys, which these values skip.
OWN_SECRETS = "--set=tls.agentSecret=agent,tls.clientSecret=client"


def agent_spec(*options):
    return pod_spec(render(OWN_SECRETS, *options), "DaemonSet")


@pytest.mark.parametrize("options", VALUE_SETS)
def test_the_chart_passes_lint(options):
    helm("lint", "--strict", CHART, *options)


def test_the_agent_gets_only_the_host_access_that_its_features_need():
    def host_access(*options):
        spec = agent_spec(*options)
        assert spec["enableServiceLinks"] is spec["automountServiceAccountToken"] is False
        paths = [volume["hostPath"]["path"] for volume in spec["volumes"] if "hostPath" in volume]
        return spec["securityContext"]["runAsUser"], spec["hostPID"], paths

    state = "/var/lib/gpustat-svc"
    assert host_access() == (0, True, [state, "/var/lib/kubelet/pod-resources", "/var/log/pods"])
    assert host_access(*NO_HOST_ACCESS) == (65534, False, [])
    assert host_access(*NO_HOST_ACCESS, "--set=agent.cdi=true") == (0, False, [state, "/"])
    assert host_access(*NO_HOST_ACCESS, "--set=agent.stateDir=/gpu") == (65534, False, ["/gpu"])


def test_the_agent_expects_a_number_of_gpus_only_if_it_is_given():
    def arguments(*options):
        return [a for a in agent_spec(*options)["containers"][0]["args"] if "expect" in a]

    assert arguments() == []
    for option in ("--set", "--set-json"):  # The second gives a float, as a file of values does.
        assert arguments(f"{option}=agent.expectGpus=8") == ["--expect-gpus=8"]


def test_a_node_selector_replaces_the_default():
    assert agent_spec()["nodeSelector"] == {"nvidia.com/gpu.present": "true"}
    assert agent_spec("--set=agent.nodeSelector.pool=gpu")["nodeSelector"] == {"pool": "gpu"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=image.tag=20261225", "tag"),
        ("--set-string=agent.tenants=false", "tenants"),
        ("--set=agent.stateDir=relative", "stateDir"),
        ("--set=agent.expectGpus=0", "expectGpus"),
        ("--set=agent.expectGpus=all", "expectGpus"),
        ("--set=agent.tenant=false", "tenant"),
        ("--set=metric.enabled=true", "metric"),
        ("--set=scheduler.extender.resource.limits.cpu=1", "resource"),
        ("--set=image.digest=latest", "digest"),
        ("--set=metrics.interval=15", "interval"),
        ("--set=metrics.operator=true", "needs metrics.enabled"),
    ],
)
def test_invalid_values_are_rejected(option, message):
    with pytest.raises(AssertionError, match=message):
        render(OWN_SECRETS, option)


def test_the_prometheus_rule_is_the_alert_file():
    objects = render(OWN_SECRETS, "--set=metrics.enabled=true,metrics.operator=true")
    alerts = yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert objects["PrometheusRule", "gpustat"]["spec"] == alerts


def test_an_operators_values_reach_both_workloads():
    digest, affinity = "sha256:" + "0" * 64, {"nodeAffinity": {}}
    pod = {"affinity": affinity, "podAnnotations": {"a": "b"}}
    pod["podLabels"] = {"team": "ml", "app.kubernetes.io/component": "ignored"}
    agent = pod | {"env": [{"name": "A", "value": "b"}], "gpuOperatorClient": True}
    objects = render(
        OWN_SECRETS,
        f"--set-json=agent={json.dumps(agent)},scheduler={json.dumps(pod)}",
        f"--set=image.digest={digest},image.pullPolicy=Never,agent.updateStrategy.type=OnDelete",
        *WITH_SCHEDULER,
    )
    for kind, component in (("DaemonSet", "agent"), ("Deployment", "scheduler")):
        template = objects[kind, f"gpustat-{component}"]["spec"]["template"]
        labels, container = template["metadata"]["labels"], template["spec"]["containers"][-1]
        assert (labels["team"], labels["app.kubernetes.io/component"]) == ("ml", component)
        assert template["metadata"]["annotations"]["a"] == "b"
        assert template["spec"]["affinity"] == affinity
        assert (container["image"][-72:], container["imagePullPolicy"]) == (f"@{digest}", "Never")
    spec = pod_spec(objects, "DaemonSet")
    assert spec["containers"][0]["env"][-1] == {"name": "A", "value": "b"}
    assert list(spec["nodeSelector"]) == ["nvidia.com/gpu.deploy.client", "nvidia.com/gpu.present"]
    assert objects["DaemonSet", "gpustat-agent"]["spec"]["updateStrategy"] == {"type": "OnDelete"}


def test_only_the_kernel_log_makes_the_agent_privileged():
    def is_privileged(*options):
        return agent_spec(*options)["containers"][0]["securityContext"].get("privileged", False)

    assert not is_privileged("--set=agent.cdi=true")
    assert is_privileged("--set=agent.kernelLog=true")


def test_the_pod_monitor_and_the_dashboard_follow_their_values():
    objects = render(
        OWN_SECRETS,
        "--set=metrics.enabled=true,metrics.operator=true,metrics.plain=true,metrics.interval=15s",
        "--set=metrics.relabelings[0].action=drop,metrics.dashboard.enabled=true",
    )
    assert objects["PodMonitor", "gpustat"]["spec"]["podMetricsEndpoints"] == [
        {
            "port": "metrics",
            "honorLabels": True,
            "interval": "15s",
            "relabelings": [{"action": "drop"}],
        }
    ]
    dashboard = objects["ConfigMap", "gpustat-dashboard"]
    assert dashboard["data"]["gpustat-svc.json"] == (CHART / "dashboard.json").read_text()
    assert dashboard["metadata"]["labels"] == {"grafana_dashboard": "1"}
