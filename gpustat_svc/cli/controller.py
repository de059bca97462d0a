"""The `controller` command."""

from pathlib import Path
from typing import Any

import click

from gpustat_svc.cli import values
from gpustat_svc.cli.cluster_options import cluster_options, prepare, require_extra
from gpustat_svc.cli.options import setting


@click.command()
@setting("--taint-devices", is_flag=True, help="Keep DRA claims off unhealthy and cordoned GPUs.")
@setting(
    "--taint-owner",
    type=values.words,
    metavar="CLUSTERROLE",
    help="Have Kubernetes remove the taints when this ClusterRole is deleted.",
)
@cluster_options
def controller(
    taint_devices: bool, taint_owner: str | None, kubeconfig: Path | None, **options: Any
) -> None:
    """Report the GPUs' health to Kubernetes, as node conditions, Events and device taints.

    The TLS options are for calling the agents.
    """
    if taint_owner and not taint_devices:
        raise click.UsageError("--taint-owner has no effect without --taint-devices.")
    require_extra()
    import uvloop

    from gpustat_svc.cluster.controller.app import run
    from gpustat_svc.cluster.controller.verdicts import FIELDS

    uvloop.run(run(prepare(FIELDS, **options), kubeconfig, taint_devices, taint_owner))
