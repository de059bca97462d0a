"""What the chart renders. These tests need helm, but no API server."""

import json

import pytest

from tests.deploy.chart import (
    EVERYTHING,
    EXTRAS,
    NO_HOST_ACCESS,
    OWN_SECRETS,
    VALUE_SETS,
    helm,
    pod_spec,
    render,
)
from tests.extender.control_plane import CHART, WITH_SCHEDULER

ALL_OBJECTS = (*EVERYTHING, *EXTRAS, "--set=metrics.operator=true,admission.enabled=true")


def agent_spec(*options):
    return pod_spec(render(OWN_SECRETS, *options), "DaemonSet")


def workloads(*options):
    """Return the specs of the agents', the controller's and the scheduler's workloads."""
    objects = render(OWN_SECRETS, *ALL_OBJECTS, *options).values()
    specs = [item["spec"] for item in objects if item["kind"] in ("DaemonSet", "Deployment")]
    assert len(specs) == 3
    return specs


def pod_specs(*options):
    return [workload["template"]["spec"] for workload in workloads(*options)]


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
        ("--set=fullnameOverride=My_GPUs", "fullnameOverride"),
        ("--set=metrics.prometheusRule.thresholds.age=1", "age"),
        ("--set=metrics.prometheusRule.enabled=true,metrics.prometheusRule.disabled={Up}", "Up,"),
        (
            "--set=tls.agentSecret=,tls.clientSecret=,tls.prometheusSecret=p",
            "needs tls.agentSecret",
        ),
    ],
)
def test_invalid_values_are_rejected(option, message):
    with pytest.raises(AssertionError, match=message):
        render(OWN_SECRETS, option)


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


def test_every_object_and_pod_has_the_common_labels_and_the_given_name():
    labels = {"team": "ml", "app.kubernetes.io/name": "other"}
    options = (f"--set-json=commonLabels={json.dumps(labels)}", "--set=fullnameOverride=mine")
    objects = render(*ALL_OBJECTS, "--set=metrics.plain=false", *options)
    for (kind, name), item in objects.items():
        assert ("mine" in name, item["metadata"]["labels"]["team"]) == (True, "ml"), (kind, name)
    for workload, plain in zip(workloads(*options), workloads(), strict=True):
        assert workload["selector"] == plain["selector"]
        expected = plain["selector"]["matchLabels"] | {"team": "ml"}
        assert workload["template"]["metadata"]["labels"] == expected


@pytest.mark.parametrize("given", [None, [], [{"key": "mine", "operator": "Exists"}]])
def test_every_pod_tolerates_the_controllers_taints(given):
    keys = ("gpustat-svc/unhealthy", "gpustat-svc/overcommitted")
    own = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys]
    parts = ("agent", "controller", "scheduler")
    for spec in pod_specs(*(f"--set-json={p}.tolerations={json.dumps(given)}" for p in parts)):
        assert spec["tolerations"] == [*(given or ()), *own]


@pytest.mark.parametrize("registry", ["", "example.com/", "localhost/", "host:5000/"])
def test_a_parent_charts_registry_and_pull_secrets_apply_to_every_image(registry):
    specs = pod_specs(
        f"--set=image.repository={registry}ml/gpus,image.tag=v1,scheduler.image={registry}sched:v2",
        "--set=global.imageRegistry=mirror.test/all,image.pullSecrets[0].name=own",
        '--set-json=global.imagePullSecrets=["text", {"name": "object"}]',
    )
    images = {container["image"] for spec in specs for container in spec["containers"]}
    assert images == {"mirror.test/all/ml/gpus:v1", "mirror.test/all/sched:v2"}
    for spec in specs:
        assert [secret["name"] for secret in spec["imagePullSecrets"]] == ["own", "text", "object"]


def test_extra_volumes_and_the_controllers_priority_class():
    volume, mount = {"name": "log", "emptyDir": {}}, {"name": "log", "mountPath": "/log"}
    agent, controller, _scheduler = pod_specs(
        f"--set-json=agent={json.dumps({'extraVolumes': [volume], 'extraVolumeMounts': [mount]})}",
        "--set=controller.priorityClassName=high",
    )
    assert (agent["volumes"][-1], agent["containers"][0]["volumeMounts"][-1]) == (volume, mount)
    assert controller["priorityClassName"] == "high"


def test_the_dashboards_config_map_follows_its_values():
    option = "--set=metrics.dashboard.enabled=true,metrics.dashboard.annotations.folder=GPUs"
    dashboard = render(OWN_SECRETS, option)["ConfigMap", "gpustat-dashboard"]
    assert dashboard["data"]["gpustat-svc.json"] == (CHART / "dashboard.json").read_text()
    assert dashboard["metadata"]["labels"] == {"grafana_dashboard": "1"}
    assert dashboard["metadata"]["annotations"] == {"folder": "GPUs"}


def test_the_pod_monitors_follow_their_values():
    objects = render(
        OWN_SECRETS,
        *ALL_OBJECTS,
        "--set=metrics.interval=15s,metrics.relabelings[0].action=keep",
        "--set=metrics.metricRelabelings[0].action=drop",
    )
    (agent,), (controller,) = (
        objects["PodMonitor", name]["spec"]["podMetricsEndpoints"]
        for name in ("gpustat", "gpustat-controller")
    )
    assert [step["action"] for step in agent.pop("relabelings")] == ["replace", "keep", "labeldrop"]
    common = {"port": "metrics", "honorLabels": True, "interval": "15s"}
    assert agent == common | {"metricRelabelings": [{"action": "drop"}]}
    assert controller == common | {"relabelings": [{"action": "keep"}]}


def test_the_controller_is_scraped_and_admits_the_peers_that_may_read_metrics():
    peer = "--set=networkPolicy.metricsFrom[0].ipBlock.cidr=10.0.0.0/8"
    objects = render(OWN_SECRETS, *ALL_OBJECTS, peer)
    deployment, monitor, policy = (
        objects[kind, "gpustat-controller"]["spec"]
        for kind in ("Deployment", "PodMonitor", "NetworkPolicy")
    )
    assert deployment["selector"] == monitor["selector"] == policy["podSelector"]
    (port,) = deployment["template"]["spec"]["containers"][0]["ports"]
    assert policy["ingress"] == [
        {"ports": [{"port": port["name"]}], "from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}
    ]


@pytest.mark.parametrize(
    ("options", "secret"),
    [
        ((), "gpustat-prometheus-tls"),
        ((OWN_SECRETS,), "client"),
        ((OWN_SECRETS, "--set=tls.prometheusSecret=mine"), "mine"),
    ],
)
def test_which_certificate_prometheus_gets(options, secret):
    objects = render("--set=metrics.enabled=true,metrics.operator=true", *options)
    tls = objects["PodMonitor", "gpustat"]["spec"]["podMetricsEndpoints"][0]["tlsConfig"]
    names = {tls["ca"]["secret"]["name"], tls["cert"]["secret"]["name"], tls["keySecret"]["name"]}
    assert names == {secret}
    assert (("Secret", secret) in objects) == (not options)
