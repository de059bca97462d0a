"""Runs helm on the chart without a cluster."""

import tempfile
from functools import cache

import yaml

from tests.extender.control_plane import CHART, NAMESPACE, WITH_CONTROLLER, WITH_SCHEDULER, run_tool
from tests.prerequisites import program

EVERYTHING = (
    *WITH_SCHEDULER,
    "--set=metrics.enabled=true,scheduler.defaultGpuMemory=20Gi",
    "--set=agent.devicePluginConfig.name=slicing,agent.devicePluginConfig.key=any",
)
# Most of a rendering's time goes to generating RSA keys, which these values skip.
OWN_SECRETS = "--set=tls.agentSecret=agent,tls.clientSecret=client"
NO_HOST_ACCESS = ("--set=agent.placements=false,agent.tenants=false",)
# Sets of values that between them turn each feature on and off.
EXTRAS = (
    *WITH_CONTROLLER,
    "--set=agent.cdi=true,agent.kernelLog=true,agent.gpuOperatorClient=true,agent.expectGpus=8",
    "--set=networkPolicy.enabled=true,metrics.plain=true,metrics.dashboard.enabled=true",
    "--set=networkPolicy.grpcFrom[0].ipBlock.cidr=10.0.0.0/8,agent.updateStrategy.type=OnDelete",
)
VALUE_SETS = [(), NO_HOST_ACCESS, (*EVERYTHING, *EXTRAS)]


@cache
def helm(*arguments):
    """Return helm's output. Each distinct command runs only once."""
    with tempfile.TemporaryDirectory() as home:
        return run_tool(program("helm"), f"--namespace={NAMESPACE}", *arguments, home=home)


def render(*options):
    """Return the chart's objects by kind and name."""
    documents = yaml.safe_load_all(helm("template", "gpustat", CHART, *options))
    return {(item["kind"], item["metadata"]["name"]): item for item in documents if item}


def pod_spec(objects, kind):
    """Return the pod spec of the first workload of a kind."""
    workload = next(item for item in objects.values() if item["kind"] == kind)
    return workload["spec"]["template"]["spec"]
