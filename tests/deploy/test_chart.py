"""What the chart renders. These tests need helm, but no API server."""

import pytest
import yaml

from tests.deploy.chart import NO_HOST_ACCESS, VALUE_SETS, helm, pod_spec, render
from tests.extender.control_plane import CHART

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


def test_a_node_selector_replaces_the_default():
    assert agent_spec()["nodeSelector"] == {"nvidia.com/gpu.present": "true"}
    assert agent_spec("--set=agent.nodeSelector.pool=gpu")["nodeSelector"] == {"pool": "gpu"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=image.tag=20261225", "tag"),
        ("--set-string=agent.tenants=false", "tenants"),
        ("--set=agent.stateDir=relative", "stateDir"),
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
