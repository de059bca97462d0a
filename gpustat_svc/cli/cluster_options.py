"""The options and the set-up that `extender` and `controller` share."""

import gc
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gpustat_client import Tls
from gpustat_svc._base.address import DEFAULT_PORT
from gpustat_svc.cli import logs
from gpustat_svc.cli.client_options import tls_options
from gpustat_svc.cli.options import Command, file_setting, log_option, setting

if TYPE_CHECKING:
    from gpustat_svc.cluster.kube.agents import Agents


def cluster_options(command: Command) -> Command:
    """Add --kubeconfig, and the options that are the keyword arguments of `prepare`."""
    for add in (
        log_option,
        tls_options,
        setting("--allow-simulated", is_flag=True, help="Accept agents that run with --simulate."),
        setting(
            "--agent-port",
            type=click.IntRange(1, 65535),
            default=DEFAULT_PORT,
            metavar="PORT",
            help="The agent's port at each node's InternalIP.",
        ),
        file_setting(
            "--kubeconfig", "How to reach the API server.  [default: the pod's service account]"
        ),
    ):
        command = add(command)
    return command


def require_extra() -> None:
    if not importlib.util.find_spec("kubernetes_asyncio"):
        raise click.UsageError("This command needs gpustat-svc[extender] installed.")


def prepare(
    fields: Sequence[str],
    *,
    agent_port: int,
    allow_simulated: bool,
    tls: Tls | None,
    log_format: str,
) -> "Agents":
    """Tune this process for a large cluster, and return the `Agents` that follow its nodes."""
    from gpustat_svc.cluster.kube.agents import Agents, AgentSettings
    from gpustat_svc.net.sockets import allow_many_connections

    try:
        agents = Agents(AgentSettings(agent_port, tls, allow_simulated), fields)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    click.get_current_context().with_resource(logs.to_stderr(log_format))
    allow_many_connections()
    gc.freeze()
    # Snapshots allocate many objects but create no cycles. With the default threshold they would
    # trigger a full collection every few seconds, each a pause of 0.2 s in a large cluster.
    gc.set_threshold(100_000)
    return agents
