"""The `serve` command, which runs the node's server."""

import gc
import os
from pathlib import Path
from typing import Any

import click

from gpustat_svc._base.address import DEFAULT_ADDRESS, Address
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.cli import logs, options, values
from gpustat_svc.cli.options import address_setting, file_setting, log_option, node_options, setting


@click.command()
@address_setting(
    "--listen", "host:port or unix:PATH. Repeatable.", multiple=True, default=[DEFAULT_ADDRESS]
)
@address_setting(
    "--listen-read-only",
    "Also serve here, but grant no leases and poll no faster. Repeatable.",
    multiple=True,
)
@address_setting("--http", "Also serve /metrics and the JSON routes on this address.")
@setting("--http-plain", is_flag=True, help="Serve --http without TLS, to anyone who can connect.")
@setting(
    "--dcgm-host-label",
    type=click.Choice(["Hostname", "hostname"]),
    default=NodeSettings.dcgm_host_label,
    help="The name of the host's label on DCGM_ metrics.",
)
@setting(
    "--interval",
    type=values.interval,
    default=f"{NodeSettings.interval:g}s",
    metavar="DURATION",
    help="The longest time between readings.",
)
@setting("--simulate", is_flag=True, help="Serve a simulated node with eight GPUs.")
@file_setting("--pause-file", "Release the driver while this file exists.")
@setting(
    "--lease-grace",
    type=values.grace,
    default=f"{NodeSettings.lease_grace:g}s",
    metavar="DURATION",
    help="How long after startup or a stall only previous holders can get leases.",
)
@setting(
    "--idle-memory",
    type=values.size_or_zero,
    metavar="SIZE",
    help="How much small desktop programs and unlisted processes may use on an idle GPU.  "
    "[default: 256MiB, or 1GiB on a desktop and on WSL]",
)
@setting(
    "--idle-warning",
    type=options.span_or_zero,
    default=f"{NodeSettings.idle_warning / 3600:g}h",
    metavar="DURATION",
    help="Record IDLE_TOO_LONG for a process or lease that is idle this long. 0 turns it off.",
)
@node_options
@options.state_dir_option
@setting("--no-state", is_flag=True, help="Keep faults and events only in memory.")
@options.kernel_log_option
@options.expect_gpus_option
@setting(
    "--fatal-xids",
    type=values.xids,
    default=",".join(map(str, NodeSettings.fatal_xids)),
    metavar="LIST",
    help="The XIDs that make a GPU unhealthy, or `none`. The default also takes in those that "
    "the kernel log calls fatal, and the fatal ones from 167 on.",
)
@setting(
    "--max-streams",
    type=click.IntRange(min=1),
    default=NodeSettings.max_streams,
    metavar="N",
    help="How many watches, leases and waiting requests may be open at once.",
)
@file_setting("--tls-cert", "The server's certificate, for TCP addresses.")
@file_setting("--tls-key", "The private key of --tls-cert.")
@file_setting("--tls-client-ca", "Require client certificates signed by this CA.")
@setting("--insecure", is_flag=True, help="Allow a non-loopback address without mutual TLS.")
@log_option
def serve(
    listen: tuple[Address, ...],
    listen_read_only: tuple[Address, ...],
    http: Address | None,
    http_plain: bool,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    insecure: bool,
    no_state: bool,
    log_format: str,
    **node_settings: Any,
) -> None:
    """Serve the GPUs that CUDA_VISIBLE_DEVICES allows."""
    # uvloop is installed only on Linux, and the client commands must also work elsewhere.
    import uvloop

    from gpustat_svc.agent.api import serve as server
    from gpustat_svc.agent.service import Node
    from gpustat_svc.net.listeners import ListenAddresses
    from gpustat_svc.net.security import ListenerSecurity
    from gpustat_svc.net.sockets import allow_many_connections

    for name in ("pause_file", "disable_sampler"):
        if node_settings["simulate"] and node_settings[name]:
            flag = f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{flag} has no effect with --simulate, which uses no driver.")
    if http_plain and not http:
        raise click.UsageError("--http-plain has no effect without --http.")
    if no_state and node_settings["state_dir"]:
        raise click.UsageError("Give either --state-dir or --no-state.")
    if not node_settings["simulate"]:
        options.add_default_paths(node_settings)
    if no_state:
        node_settings["state_dir"] = None
    click.get_current_context().with_resource(logs.to_stderr(log_format))
    allow_many_connections()
    gc.freeze()  # Imported modules are never freed, so the garbage collector can skip them.
    # Each message to a stream makes a few objects that live until the next. With the default of
    # 700, the collector would scan them again and again.
    gc.set_threshold(20_000)
    security = ListenerSecurity(tls_cert, tls_key, tls_client_ca, insecure, http_plain)
    node = Node(NodeSettings(**node_settings), os.environ)
    uvloop.run(server.serve(node, ListenAddresses(listen, listen_read_only, http), security))
