"""The commands that examine this node themselves, with no server: `doctor` and `inject`."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpustat_svc._base.errors import Code, ServiceError
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.store.location import servers_directory
from gpustat_svc.cli import options, values
from gpustat_svc.cli.oneshot import ask_once, wait_for_driver
from gpustat_svc.cli.options import json_option, node_options, runtime_options
from gpustat_svc.cli.output import EXIT_NEGATIVE_ANSWER, EXIT_UNAVAILABLE, CommandError, print_json
from gpustat_svc.model.findings import all_findings
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, Finding
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse, PreviewInjectionRequest

if TYPE_CHECKING:
    from gpustat_svc.agent.service import Node
    from gpustat_svc.agent.snapshots.publication import Publication

T = TypeVar("T")


@click.command()
@node_options
@options.state_dir_option
@options.kernel_log_option
@options.expect_gpus_option
@runtime_options
@click.option("--timings", is_flag=True, help="Instead, print what each NVML call costs here.")
@json_option
def doctor(runtime: Runtime, timings: bool, as_json: bool, **node_settings: Any) -> None:
    """Check the driver, the GPUs' health, visibility, CDI and time-slicing, and suggest fixes."""
    if timings:
        from gpustat_svc.cli.timings import print_timings

        print_timings(node_settings["disable_sampler"], as_json)
        return
    node_settings["state_dir"] = node_settings["state_dir"] or servers_directory(os.environ)
    options.add_default_paths(node_settings)
    config, latest = _ask_node(node_settings, lambda node: _config_and_latest(node, runtime))
    if as_json:
        print_json(config)
    else:
        from gpustat_svc.cli.render.diagnosis import doctor_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(doctor_view(config, latest.header.driver_version, latest.gpus))
    _exit_on_error(all_findings(config))


@click.command()
@click.argument("devices", nargs=-1, metavar="DEVICE...")
@click.option(
    "--config",
    type=values.oci_config_file,
    metavar="FILE",
    help="The container's OCI config.json, or - for stdin. It is only read.",
)
@click.option("--check", is_flag=True, help="Only check a config that already has its devices.")
@node_options
@runtime_options
@json_option
def inject(
    devices: tuple[str, ...],
    config: PreviewInjectionRequest | None,
    check: bool,
    runtime: Runtime,
    as_json: bool,
    **node_settings: Any,
) -> None:
    """Show what CDI devices, such as nvidia.com/gpu=0, add to a container, and what would fail.

    The config that results is `oci_config_json` in the output of --json.
    """
    if check and (devices or not config):
        raise click.UsageError("--check takes a --config, and no devices.")
    if not (devices or config):
        raise click.UsageError("Name a CDI device, such as nvidia.com/gpu=all, or give a --config.")
    request = PreviewInjectionRequest(
        devices=[name for text in devices for name in valid_unicode(text).split(",")],
        oci_config_json=config.oci_config_json if config else "",
        runtime=runtime,
        check_only=check,
    )
    response = _ask_node(node_settings, lambda node: node.preview(request, probe=True))
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.diagnosis import injection_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(injection_view(response))
    _exit_on_error(response.findings)


async def _config_and_latest(
    node: "Node", runtime: Runtime
) -> tuple[GetConfigResponse, "Publication"]:
    from gpustat_svc.agent.health.verdicts import LOW_SAMPLES_FOR_RESET

    # A sampler is known to be slow only after its second run, and a reset takes more to show.
    for _ in range(LOW_SAMPLES_FOR_RESET if node.pipeline.state.records.has_faults else 1):
        await node.pipeline.get(0)
    return await node.config([], runtime), await node.pipeline.get()


def _ask_node(settings: dict[str, Any], ask: Callable[["Node"], Awaitable[T]]) -> T:
    """Return the result of `ask` on a node that runs in this process."""
    from gpustat_svc.agent.service import Node

    async def ask_when_ready(node: Node) -> T:
        async def read_outage() -> Finding:
            return (await node.pipeline.get(0, frozenset())).header.error

        await wait_for_driver(read_outage)
        return await ask(node)

    try:
        return ask_once(Node(NodeSettings(**settings, read_only=True), os.environ), ask_when_ready)
    except ServiceError as error:
        if error.code == Code.NOT_CHECKED:
            raise CommandError(str(error), EXIT_UNAVAILABLE) from error
        raise click.UsageError(str(error).replace("oci_config_json", "--config")) from error


def _exit_on_error(findings: Iterable[Finding]) -> None:
    if any(finding.severity == SEVERITY_ERROR for finding in findings):
        sys.exit(EXIT_NEGATIVE_ANSWER)
