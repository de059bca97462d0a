"""The `serve` command."""

import gc
import os
from pathlib import Path
from typing import Any

import click

from gpustat_svc.cli import logs, values
from gpustat_svc.cli.options import file_setting, log_option, node_options, setting
from gpustat_svc.common.address import DEFAULT_ADDRESS, Address, parse_address
from gpustat_svc.node.settings import NodeSettings

_DEFAULTS = NodeSettings()


@click.command()
@setting(
    "--listen",
    type=parse_address,
    multiple=True,
    default=[DEFAULT_ADDRESS],
    metavar="ADDR",
    help="host:port or unix:PATH. Repeat it for more.",
)
@setting(
    "--http",
    type=parse_address,
    metavar="ADDR",
    help="Also serve /metrics and the JSON routes here.",
)
@setting(
    "--interval",
    type=values.interval,
    default=f"{_DEFAULTS.interval:g}s",
    metavar="DURATION",
    help="The longest time between readings.",
)
@setting("--simulate", is_flag=True, help="Serve a made-up node of eight GPUs.")
@file_setting("--pause-file", "Let go of the driver while this file exists.")
@setting(
    "--lease-grace",
    type=values.grace,
    default=f"{_DEFAULTS.lease_grace:g}s",
    metavar="DURATION",
    help="How long after the start only earlier holders get leases.",
)
@node_options
@setting(
    "--fatal-xids",
    type=values.xids,
    default=",".join(map(str, _DEFAULTS.fatal_xids)),
    metavar="LIST",
    help="The XIDs that make a GPU unhealthy, or `none`.",
)
@setting(
    "--max-streams",
    type=click.IntRange(min=1),
    default=_DEFAULTS.max_streams,
    metavar="N",
    help="How many watches and leases may be open at once.",
)
@file_setting("--tls-cert", "The server's certificate, for TCP addresses.")
@file_setting("--tls-key", "Its key.")
@file_setting("--tls-client-ca", "Require client certificates from this authority.")
@setting("--insecure", is_flag=True, help="Allow a non-loopback address without mutual TLS.")
@log_option
def serve(
    listen: tuple[Address, ...],
    http: Address | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    insecure: bool,
    log_format: str,
    **node_settings: Any,
) -> None:
    """Serve the GPUs that CUDA_VISIBLE_DEVICES allows."""
    # Imported here, because the other commands also run where uvloop does not.
    import uvloop

    from gpustat_svc.errors import StartError
    from gpustat_svc.node.node import Node
    from gpustat_svc.server import serve as server
    from gpustat_svc.server.security import ListenerSecurity
    from gpustat_svc.sockets import allow_many_connections

    if node_settings["simulate"] and node_settings["pause_file"]:
        raise click.UsageError("--pause-file lets go of the driver, and --simulate uses none.")
    logs.set_up(log_format)
    allow_many_connections()
    gc.freeze()  # What was imported stays, so no collection need ever walk it.
    try:
        security = ListenerSecurity(tls_cert, tls_key, tls_client_ca, insecure)
        node = Node(NodeSettings(**node_settings), os.environ)
        uvloop.run(server.serve(node, listen, http, security))
    except StartError as error:
        raise click.UsageError(str(error)) from error
