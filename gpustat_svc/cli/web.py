"""The `web` command, which serves a live page of one node or many."""

import click

from gpustat_svc._base.address import Address, parse_address
from gpustat_svc.cli import logs
from gpustat_svc.cli.client_options import servers_options
from gpustat_svc.cli.options import log_option
from gpustat_svc.cli.servers import Servers


# --listen and --insecure have no environment variables here, because GPUSTAT_LISTEN and
# GPUSTAT_INSECURE configure `serve`.
@click.command()
@servers_options
@click.option(
    "--listen",
    type=parse_address,
    default="127.0.0.1:50080",
    show_default=True,
    metavar="ADDR",
    help="Where to serve the page: host:port, or unix:PATH for a reverse proxy.",
)
@click.option("--insecure", is_flag=True, help="Allow a non-loopback --listen.")
@log_option
def web(servers: Servers, listen: Address, insecure: bool, log_format: str) -> None:
    """Serve a live, read-only page of the servers' GPUs. The TLS options are for calling them."""
    import asyncio

    from gpustat_svc.net.sockets import allow_many_connections
    from gpustat_svc.web.app import serve
    from gpustat_svc.web.lab import Lab

    click.get_current_context().with_resource(logs.to_stderr(log_format))
    allow_many_connections()
    asyncio.run(serve(Lab(servers.addresses, servers.tls), listen, insecure))
