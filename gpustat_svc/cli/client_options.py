"""The options of the commands that call servers, as decorators."""

import functools
from typing import Any

import click

from gpustat_client import GpuStatsError, Tls
from gpustat_svc._base.address import DEFAULT_ADDRESS
from gpustat_svc._base.pem import PemFiles
from gpustat_svc._base.servers import parse_servers
from gpustat_svc.cli import values
from gpustat_svc.cli.options import Command, Decorator, file_setting, setting
from gpustat_svc.cli.output import CommandError, exit_status, format_error
from gpustat_svc.cli.servers import Servers
from gpustat_svc.model.usage_filter import UsageFilter


def tls_options(command: Command) -> Command:
    """Add a client's TLS options, and pass the command `tls`, which is None if none is set."""

    @file_setting("--tls-ca", "The CA certificate that signed the server's certificate.")
    @file_setting("--tls-cert", "This client's certificate, for mutual TLS.")
    @file_setting("--tls-key", "The private key of --tls-cert.")
    @setting("--tls-server-name", metavar="NAME", help="The name in the server's certificate.")
    @functools.wraps(command)
    def with_tls(**options: Any) -> None:
        tls = {name: options.pop(f"tls_{name}") for name in ("ca", "cert", "key", "server_name")}
        command(tls=Tls(**tls) if any(tls.values()) else None, **options)

    return with_tls


class _ServerList(click.ParamType):  # type: ignore[type-arg]  # Older clicks have no parameter.
    name = "servers"
    envvar_list_splitter = "\n"  # The default would split a socket's path at its spaces.

    def convert(self, value: str, param: Any, ctx: Any) -> list[str]:
        try:
            return list(map(str, parse_servers(value)))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _server_options(help: str) -> Decorator:
    """Return a decorator that adds --server and the TLS options, and passes `servers`."""

    def add_to(command: Command) -> Command:
        @setting(
            "--server",
            type=_ServerList(),
            multiple=True,
            callback=values.flatten,
            default=[DEFAULT_ADDRESS],
            metavar="ADDR",
            help=help,
        )
        @tls_options
        @functools.wraps(command)
        def with_servers(server: list[str], tls: Tls | None, **options: Any) -> None:
            try:
                if tls:  # Bad files are reported once here, instead of once for each server.
                    PemFiles(tls.ca, tls.cert, tls.key)
            except ValueError as error:
                raise click.UsageError(str(error)) from error
            try:
                command(servers=Servers(list(dict.fromkeys(server)), tls), **options)
            except GpuStatsError as error:
                raise CommandError(format_error(error), exit_status(error)) from error

        return with_servers

    return add_to


servers_options = _server_options(
    "HOST[:PORT], unix:PATH, or @FILE with one on each line. Repeat it, or use commas."
)


def client_options(command: Command) -> Command:
    """Add the options of a command for a single server, and pass it an open `client`."""

    @_server_options("The server, as HOST[:PORT] or unix:PATH.")
    @functools.wraps(command)
    def with_client(servers: Servers, **options: Any) -> None:
        if not servers.is_one:
            raise click.UsageError(
                f"`{click.get_current_context().info_name}` works on one node, but "
                f"{len(servers.addresses)} servers are given. Name one with --server."
            )
        with servers.client() as client:
            command(client=client, **options)

    return with_client


def usage_options(command: Command) -> Command:
    """Add --user and --idle-for, and pass the command the filter as `wanted`."""

    @click.option(
        "--user", type=values.words, metavar="NAME", help="Only this user's processes and leases."
    )
    @click.option(
        "--idle-for",
        type=values.time_span,
        metavar="DURATION",
        help="Only processes and leases that have not computed for this long, such as 1h.",
    )
    @functools.wraps(command)
    def with_filter(user: str | None, idle_for: float | None, **options: Any) -> None:
        command(wanted=UsageFilter(user, idle_for), **options)

    return with_filter
