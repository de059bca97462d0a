"""The `controller` command."""

from pathlib import Path
from typing import Any

import click

from gpustat_svc._base.address import TcpAddress
from gpustat_svc.cli import values
from gpustat_svc.cli.cluster_options import cluster_options, prepare, require_extra
from gpustat_svc.cli.options import setting
from gpustat_svc.cluster.controller.settings import (
    DEFAULT_TAINT_LIMIT,
    ControllerSettings,
    TaintLimit,
    parse_taint_limit,
)


@click.command()
@setting("--taint-devices", is_flag=True, help="Keep DRA claims off unhealthy and cordoned GPUs.")
@setting(
    "--taint-owner",
    type=values.words,
    metavar="CLUSTERROLE",
    help="Have Kubernetes remove the taints when this ClusterRole is deleted.",
)
@setting(
    "--wait-for-device-taints",
    is_flag=True,
    help="While the cluster serves no DeviceTaintRules, do all the rest instead of exiting.",
)
@setting("--taint-nodes", is_flag=True, help="Keep new pods off nodes that have a sick GPU.")
@setting(
    "--max-tainted-nodes",
    type=parse_taint_limit,
    metavar="N",
    help=f"A number, or a percentage of the GPU nodes.  [default: {DEFAULT_TAINT_LIMIT}]",
)
@setting(
    "--advertise-memory",
    is_flag=True,
    help="Keep the resource gpustat-svc/gpu-memory on nodes whose GPUs are shared.",
)
@setting(
    "--http",
    type=values.tcp_address,
    metavar="ADDR",
    help="Serve /metrics and /healthz on this host:port, without TLS.",
)
@cluster_options
def controller(
    taint_devices: bool,
    taint_owner: str | None,
    wait_for_device_taints: bool,
    taint_nodes: bool,
    max_tainted_nodes: TaintLimit | None,
    advertise_memory: bool,
    http: TcpAddress | None,
    kubeconfig: Path | None,
    **options: Any,
) -> None:
    """Report the GPUs' health and memory to Kubernetes: as conditions, taints and a resource.

    The TLS options are for calling the agents.
    """
    if (taint_owner or wait_for_device_taints) and not taint_devices:
        option = "--taint-owner" if taint_owner else "--wait-for-device-taints"
        raise click.UsageError(f"{option} has no effect without --taint-devices.")
    if max_tainted_nodes and not taint_nodes:
        raise click.UsageError("--max-tainted-nodes has no effect without --taint-nodes.")
    taint_limit = (max_tainted_nodes or DEFAULT_TAINT_LIMIT) if taint_nodes else None
    settings = ControllerSettings(
        taint_devices, taint_owner, wait_for_device_taints, taint_limit, advertise_memory, http
    )
    require_extra()
    import uvloop

    from gpustat_svc.cluster.controller.app import run, snapshot_fields

    uvloop.run(run(prepare(snapshot_fields(settings), **options), kubeconfig, settings))
