"""The `extender` command."""

import gc
from pathlib import Path

import click

from gpustat_client import Tls
from gpustat_svc.cli import logs, values
from gpustat_svc.cli.client_options import (
    tls_options,
)
from gpustat_svc.cli.options import file_setting, log_option, setting
from gpustat_svc.cli.output import EXIT_UNAVAILABLE, CommandError
from gpustat_svc.common.address import TcpAddress


def _default_memory(text: str) -> int:
    """Return a size in bytes, written like the gpu-memory annotation or like other size options."""
    from gpustat_svc.extender.objects import parse_gpu_memory

    return parse_gpu_memory(text) or values.memory(text)


@click.command()
@setting(
    "--listen",
    type=values.tcp_address,
    default="127.0.0.1:50052",
    metavar="ADDR",
    help="The host:port on which to answer kube-scheduler.",
)
@file_setting("--kubeconfig", "How to reach the API server.  [default: the pod's service account]")
@setting(
    "--agent-port",
    type=click.IntRange(1, 65535),
    default=50051,
    metavar="PORT",
    help="The agent's port at each node's InternalIP.",
)
@setting(
    "--default-gpu-memory",
    type=_default_memory,
    metavar="SIZE",
    help="Memory per replica for pods without a gpu-memory annotation.  [default: reject them]",
)
@setting("--allow-simulated", is_flag=True, help="Accept agents that run with --simulate.")
@tls_options
@setting("--insecure", is_flag=True, help="Allow a non-loopback --listen.")
@log_option
def extender(
    listen: TcpAddress,
    kubeconfig: Path | None,
    agent_port: int,
    default_gpu_memory: int | None,
    allow_simulated: bool,
    tls: Tls | None,
    insecure: bool,
    log_format: str,
) -> None:
    """Keep kube-scheduler from putting more declared memory on a shared GPU than it has.

    The TLS options are for calling the agents.
    """
    import uvloop

    from gpustat_svc.sockets import allow_many_connections

    try:
        from gpustat_svc.kube.api import ApiError
    except ModuleNotFoundError as error:
        raise click.UsageError("This command needs gpustat-svc[extender] installed.") from error
    from gpustat_svc.extender.app import serve
    from gpustat_svc.extender.cluster import ClusterCache
    from gpustat_svc.extender.node_capacity import FIELDS
    from gpustat_svc.kube.agents import Agents, AgentSettings

    try:
        agents = Agents(AgentSettings(agent_port, tls, allow_simulated), FIELDS)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    click.get_current_context().with_resource(logs.to_stderr(log_format))
    allow_many_connections()
    gc.freeze()
    # Snapshots allocate many objects but create no cycles. With the default threshold they would
    # trigger a full collection every few seconds, each a pause of 0.2 s in a large cluster.
    gc.set_threshold(100_000)
    cache = ClusterCache(agents, default_gpu_memory)
    try:
        uvloop.run(serve(cache, listen, kubeconfig, insecure))
    except ApiError as error:
        raise CommandError(f"Cannot list the pods and nodes: {error}", EXIT_UNAVAILABLE) from error
