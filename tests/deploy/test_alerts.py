"""promtool runs the alert rules on a clock of its own, with one step for each minute."""

import json
import re
import subprocess

import pytest
import yaml

from tests.deploy.chart import OWN_SECRETS, render
from tests.double.machine import GIB, Error, memory
from tests.extender.control_plane import CHART, NAMESPACE
from tests.harness import HTTP, eventually, fetch
from tests.sharing.kubelet import replicas
from tests.sharing.pods import UID, run_pod

FILE = yaml.safe_load((CHART / "alerts.yaml").read_text())
RULE = "--set=metrics.prometheusRule.enabled=true"
END = 60
GPU = 'gpu="0",UUID="a"'
AGENT = {'gpustat_info{node="n"}': 1, "gpustat_driver_up{}": 1, "gpustat_sampler_runs_total{}": 9}
CONTROLLER = {"gpustat_controller_info{}": 1, "gpustat_controller_synced{}": 1}
FULL = {f"DCGM_FI_DEV_FB_FREE{{{GPU}}}": 1, f"DCGM_FI_DEV_FB_USED{{{GPU}}}": 99}
# For each alert, this has the program that reports its cause, and the samples that make it fire.
CAUSES = {
    "GpuDriverUnreadable": (AGENT, {'gpustat_driver_error{code="NO_GPUS"}': 1}),
    "GpuReadingsStale": (AGENT, {"gpustat_sample_age_seconds{}": 500}),
    "GpuUnhealthy": (AGENT, {f'gpustat_gpu_health{{{GPU},state="unhealthy"}}': 1}),
    "GpuDegraded": (AGENT, {f'gpustat_gpu_health{{{GPU},state="degraded"}}': 1}),
    "GpuNodeFault": (AGENT, {'gpustat_node_condition{code="GPU_MISSING"}': 1}),
    "GpuHealthUnknown": (AGENT, {f'gpustat_gpu_condition{{{GPU},code="FAULTS_UNKNOWN"}}': 1}),
    "SharedGpuNearlyFull": (AGENT, FULL | {f"gpustat_replicas_held{{{GPU}}}": 2}),
    "GpuLeaseOverrun": (AGENT, {f"gpustat_lease_overrun_bytes{{{GPU}}}": GIB}),
    "GpuCdiSpecBroken": (AGENT, {'gpustat_cdi_findings{code="HOOK_MISSING",level="error"}': 1}),
    "GpuAgentDown": (CONTROLLER, {'gpustat_controller_agent_up{node="n"}': 0}),
    "GpuControllerNotSynced": (CONTROLLER, {"gpustat_controller_synced{}": 0}),
    "GpuControllerWritesFailing": (CONTROLLER, {"gpustat_controller_failing_writes{}": 3}),
    "GpuNodeTaintWithheld": (CONTROLLER, {'gpustat_controller_taint_withheld{node="n"}': 1}),
    "GpuDeviceTaintsNotServed": (CONTROLLER, {"gpustat_controller_device_taints_served{}": 0}),
}


def chart_rules(*options):
    return render(OWN_SECRETS, RULE, *options)["PrometheusRule", "gpustat"]["spec"]


def alert_names(rules):
    return {rule["alert"] for rule in rules["groups"][0]["rules"] if "alert" in rule}


def target(address, *spans, **labels):
    """Return the input series of a scrape target.

    A span is a first minute, a last minute and the samples of each scrape, or None if they fail.
    """
    labels = {"job": "gpu", "instance": address} | labels
    steps = {}
    for first, last, samples in spans:
        for sample, value in ((samples or {}) | {"up{}": int(samples is not None)}).items():
            name, own = sample.removesuffix("}").split("{", 1)
            added = [f'{key}="{text}"' for key, text in labels.items() if f'{key}="' not in own]
            series = f"{name}{{{','.join(filter(None, [own, *added]))}}}"
            values = steps.setdefault(series, ["stale"] * (END + 1))
            values[first : last + 1] = [str(value)] * (last + 1 - first)
    return [{"series": series, "values": " ".join(values)} for series, values in steps.items()]


def pod(name, *spans, **labels):
    """Return the series of a target that has the labels of its pod."""
    return target(f"{name}:9400", *spans, pod=name, controller_revision_hash=name, **labels)


def equals(expression, minute, value):
    samples = [{"labels": "{}", "value": value}]
    return {"expr": f"{expression} or vector(0)", "eval_time": f"{minute}m", "exp_samples": samples}


def firing(minute, *names):
    """Return a check that exactly these alerts fire, once each."""
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
    expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}


def fires_as_one(name, first, last):
    """Return the checks that one alert fires from minute to minute, with no gap or new label."""
    steps = f'count_over_time(ALERTS{{alertname="{name}"}}[{last - first}m30s])'
    always = steps.replace('"}', '",alertstate="firing"}')
    return [equals(f"count({steps})", last, 1), equals(f"max({always})", last, last - first + 1)]


@pytest.fixture
def check(promtool, tmp_path):
    def check(series, *checks, rules=FILE, alerts=()):
        test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
        tests = {"rule_files": ["rules.json"], "tests": [test | {"alert_rule_test": alerts}]}
        (tmp_path / "test.json").write_text(json.dumps(tests))
        (tmp_path / "rules.json").write_text(json.dumps(rules))
        command = [promtool, "test", "rules", tmp_path / "test.json"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return check


def test_every_alert_has_a_cause_here_and_the_chart_adds_only_its_namespace():
    assert alert_names(FILE) == CAUSES.keys()
    rules = zip(chart_rules()["groups"][0]["rules"], FILE["groups"][0]["rules"], strict=True)
    for rendered, rule in rules:
        assert rendered == rule | {"labels": rule.get("labels", {}) | {"namespace": NAMESPACE}}


@pytest.mark.parametrize("name", CAUSES)
@pytest.mark.parametrize("deployment", ["chart", "lab"])
def test_an_alert_outlasts_a_restart_of_its_source_and_ends_with_its_cause(check, name, deployment):
    """The source is away for three minutes, and then takes one to find the cause again."""
    well, cause = CAUSES[name]
    before = (0, 20, well | cause)
    after = [(21, 23, None), (24, 24, well), (25, 40, well | cause), (41, END, well)]
    if deployment == "chart":
        series, rules = pod("old", before) + pod("new", *after[1:]), chart_rules()
    else:
        series, rules = target("host", before, *after), FILE
    check(series, firing(20, name), *fires_as_one(name, 20, 40), firing(43), rules=rules)


@pytest.mark.parametrize("sign", [{"gpustat_driver_up{}": 0}, {"gpustat_sampler_runs_total{}": 1}])
def test_an_alert_outlasts_a_restart_or_a_stall_between_two_scrapes(check, sign):
    sick = AGENT | CAUSES["GpuUnhealthy"][1]
    series = target("host", (0, 9, sick), (10, 10, AGENT | sign), (11, END, sick))
    check(series, *fires_as_one("GpuUnhealthy", 5, 20))


def test_an_agent_that_stays_away_has_its_own_alert_and_the_others_end(check):
    series = target("host", (0, 9, AGENT | CAUSES["GpuUnhealthy"][1]), (10, END, None))
    check(series, firing(16, "GpuAgentDown", "GpuUnhealthy"), firing(26, "GpuAgentDown"))


OLD_AGENT = pod("old", (0, 9, AGENT), node="n")


@pytest.mark.parametrize(
    "evidence",
    [
        pod("new", (11, 19, None), node="n") + pod("newer", (21, END, None), node="n"),
        target("kube-state-metrics", (0, END, {'kube_node_info{node="n"}': 1}), job="other"),
        target("kubelet", (0, END, {}), job="other", node="n"),
        pod("controller", (10, END, CONTROLLER | CAUSES["GpuAgentDown"][1]), job="controller"),
    ],
    ids=["failing pods", "kube-state-metrics", "the kubelet", "the controller"],
)
def test_a_replacement_agent_that_never_starts_is_down(check, evidence):
    check(OLD_AGENT + evidence, firing(14), *fires_as_one("GpuAgentDown", 15, 40))


@pytest.mark.parametrize(
    "later",
    [
        [],
        pod("new", (13, END, AGENT), node="n"),
        pod("new", (11, END, AGENT), node="n") + target("old:9400", (20, END, None), node="m"),
    ],
    ids=["the node is removed", "the agent is replaced", "another node's pod has its address"],
)
def test_an_agent_is_not_down_merely_because_its_pod_is_gone(check, later):
    check(
        OLD_AGENT + later, equals('count(last_over_time(ALERTS{alertstate="firing"}[1h]))', 40, 0)
    )


def test_one_of_two_agents_of_a_host_is_down(check):
    series = target("a", (0, END, AGENT)) + target("b", (0, 9, AGENT), (10, END, None))
    check(series, firing(15, "GpuAgentDown"))


def test_an_absent_controller_fires_only_where_the_chart_runs_one(check):
    series = pod("old", (0, 9, CONTROLLER)) + pod("new", (20, 30, None), (31, END, CONTROLLER))
    checks = firing(14), *fires_as_one("GpuControllerDown", 15, 30), firing(31)
    check(series, *checks, rules=chart_rules("--set=controller.enabled=true"))
    check(series, firing(20), rules=chart_rules())
    check(series, firing(20))


def test_nothing_fires_for_a_pause_a_cordon_a_note_or_a_full_gpu_that_is_not_shared(check):
    samples = CAUSES["GpuUnhealthy"][1] | FULL
    samples |= {
        'gpustat_driver_error{code="PAUSED"}': 1,
        f'gpustat_gpu_condition{{{GPU},code="CORDONED"}}': 1,
        'gpustat_cdi_findings{code="NO_SPECS",level="info"}': 1,
        f'gpustat_tenant_used_bytes{{{GPU},pod="alone"}}': GIB,
        f'gpustat_tenant_used_bytes{{{GPU},pod="reservation"}}': 0,
        f'gpustat_replicas_held{{{GPU},GPU_I_ID="1"}}': 2,
    }
    check(target("host", (0, END, AGENT | samples)), firing(20))


def test_thresholds_and_switches(check):
    names = ("GpuReadingsStale", "SharedGpuNearlyFull", "GpuLeaseOverrun", "GpuDegraded")
    samples = AGENT | {key: value for name in names for key, value in CAUSES[name][1].items()}
    series = target("host", (0, END, samples))
    check(series, firing(20, *names), rules=chart_rules())
    thresholds = {"readingAgeSeconds": 2e6, "freeMemoryPercent": 0.5, "leaseOverrunMiB": 1024}
    values = json.dumps({"thresholds": thresholds, "disabled": ["GpuDegraded"]})
    check(series, firing(20), rules=chart_rules(f"--set-json=metrics.prometheusRule={values}"))

    operator = (OWN_SECRETS, "--set=metrics.enabled=true,metrics.operator=true")
    assert ("PrometheusRule", "gpustat") in render(*operator)
    assert ("PrometheusRule", "gpustat") not in render(*operator, RULE.replace("true", "false"))
    assert ("PodMonitor", "gpustat") not in render(OWN_SECRETS, RULE)


def scraped(server, wanted):
    """Return an agent's samples, once its metrics contain some text."""
    url = f"http://{server.http_address}/metrics"
    text = eventually(lambda: wanted in (text := fetch(url)[1]) and text)
    found = re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
    return {name + (labels or "{}"): float(value) for name, labels, value in found}


def alert(name, minute, labels, summary, description):
    annotations = {"summary": summary, "description": description}
    expected = {"exp_labels": {"job": "gpu", "node": "n"} | labels, "exp_annotations": annotations}
    return {"alertname": name, "eval_time": f"{minute}m", "exp_alerts": [expected]}


def test_alerts_give_the_codes_and_remedies_of_a_real_agent_even_while_it_is_away(
    check, machine, serve
):
    machine.gpus[2].remapped_rows = (0, 0, 0, 1)
    server = serve(*HTTP, "--expect-gpus", 5, NODE_NAME="n")
    server.fresh()
    machine.raise_xid(machine.gpus[2], 79)
    samples, snapshot = scraped(server, "XID_79"), server.fresh()
    remedies = {c.code: c.remedy for c in snapshot.gpus[2].health.conditions}
    assert remedies.keys() == {"ROW_REMAP_FAILED", "XID_79"}
    causes = "".join(f"{code}: {remedy} " for code, remedy in sorted(remedies.items()))
    unhealthy = (
        {"gpu": "2", "UUID": machine.gpus[2].uuid, "state": "unhealthy", "severity": "critical"},
        "GPU 2 of n should get no work.",
        f"{causes}`gpustat-svc show` on that node tells more.",
    )
    missing = (
        {"code": "GPU_MISSING", "severity": "critical"},
        "n has the fault GPU_MISSING, even if its GPUs look healthy.",
        f"{snapshot.conditions[0].remedy} `gpustat-svc doctor` on that node tells more.",
    )
    alerts = [alert("GpuUnhealthy", minute, *unhealthy) for minute in (2, 7)]
    alerts += [alert("GpuNodeFault", minute, *missing) for minute in (2, 7)]
    check(target("host", (0, 4, samples), (5, END, None)), alerts=alerts)


def test_the_alert_for_an_outage_gives_its_fix(check, machine, serve):
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    server = serve(*HTTP, NODE_NAME="n")
    samples = scraped(server, "DRIVER_NOT_LOADED")
    (fix,) = (
        f.fix for f in server.client.config().server.findings if f.code == "DRIVER_NOT_LOADED"
    )
    expected = (
        {"code": "DRIVER_NOT_LOADED", "severity": "critical"},
        "n cannot read its GPU driver: DRIVER_NOT_LOADED.",
        f"{fix} `gpustat-svc doctor` on that node tells more.",
    )
    check(target("host", (0, END, samples)), alerts=[alert("GpuDriverUnreadable", 3, *expected)])


@pytest.mark.parametrize(
    ("code", "summary"),
    [
        ("HEALTH_CHECK_FAILED", "The health queries of GPU 0 of n fail, so it gets no work."),
        ("FAULTS_UNKNOWN", "The stored faults of GPU 0 of n cannot be read, so it gets no work."),
    ],
)
def test_the_alert_for_unknown_health_names_its_cause(check, code, summary):
    samples = {
        f'gpustat_gpu_condition{{{GPU},code="{code}"}}': 1,
        f'gpustat_remedy_info{{{GPU},code="{code}",remedy="Look."}}': 1,
    }
    labels = {"gpu": "0", "UUID": "a", "code": code, "severity": "warning"}
    description = "Look. `gpustat-svc doctor` on that node tells more."
    alerts = [alert("GpuHealthUnknown", 6, labels, summary, description)]
    check(target("host", (0, END, AGENT | samples)), alerts=alerts)


def test_four_kai_pods_fill_a_gpu_of_which_one_replica_is_held(check, machine, serve, kubelet):
    gpu = machine.gpus[0]
    gpu.memory = memory(used=79 * GIB)
    kubelet.advertise([gpu], 100)
    kubelet.place("kai-resource-reservation/gpu-reservation", *replicas(gpu, 1))
    for number in range(4):
        run_pod(machine, gpu, f"kai-{number}", f"{UID[:-1]}{number}", 19 * GIB)
    server = serve(*HTTP, "--kubelet-socket", kubelet.path)
    scraped(server, "gpu-reservation")
    series = target("host", (0, END, scraped(server, 'pod="kai-3"')))
    check(series, equals("max(gpustat_replicas_held)", 11, 1), firing(11, "SharedGpuNearlyFull"))
