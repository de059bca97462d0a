"""The `extender` command."""

from pathlib import Path
from typing import Any

import click

from gpustat_svc._base.address import TcpAddress
from gpustat_svc.cli import values
from gpustat_svc.cli.cluster_options import cluster_options, prepare, require_extra
from gpustat_svc.cli.options import setting
from gpustat_svc.cli.output import EXIT_UNAVAILABLE, CommandError


def _default_memory(text: str) -> int:
    """Return a size in bytes, written like the gpu-memory annotation or like other size options."""
    from gpustat_svc.cluster.kube.gpu_objects import parse_gpu_memory

    return parse_gpu_memory(text) or values.memory(text)


@click.command()
@setting(
    "--listen",
    type=values.tcp_address,
    default="127.0.0.1:50052",
    metavar="ADDR",
    help="The host:port on which to answer kube-scheduler.",
)
@setting(
    "--default-gpu-memory",
    type=_default_memory,
    metavar="SIZE",
    help="Memory per replica for pods without a gpu-memory annotation.  [default: reject them]",
)
@setting("--insecure", is_flag=True, help="Allow a non-loopback --listen.")
@cluster_options
def extender(
    listen: TcpAddress,
    default_gpu_memory: int | None,
    insecure: bool,
    kubeconfig: Path | None,
    **options: Any,
) -> None:
    """Keep kube-scheduler from putting more declared memory on a shared GPU than it has.

    The TLS options are for calling the agents.
    """
    require_extra()
    import uvloop

    from gpustat_svc.cluster.extender.app import serve
    from gpustat_svc.cluster.extender.cluster import ClusterCache
    from gpustat_svc.cluster.extender.node_capacity import FIELDS
    from gpustat_svc.cluster.kube.api import ApiError

    cache = ClusterCache(prepare(FIELDS, **options), default_gpu_memory)
    try:
        uvloop.run(serve(cache, listen, kubeconfig, insecure))
    except ApiError as error:
        raise CommandError(f"Cannot list the pods and nodes: {error}", EXIT_UNAVAILABLE) from error
