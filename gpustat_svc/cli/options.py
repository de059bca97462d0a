"""Groups of options that several commands share, as decorators."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from gpustat_client import Tls
from gpustat_svc.cdi import RUNTIMES
from gpustat_svc.cli import logs, values
from gpustat_svc.cli.servers import Servers
from gpustat_svc.common.address import DEFAULT_ADDRESS, parse_address
from gpustat_svc.common.pem import PemFiles
from gpustat_svc.common.quantities import parse_size
from gpustat_svc.common.servers import parse_servers
from gpustat_svc.model.usage import ProcessFilter
from gpustat_svc.node.settings import NodeSettings
from gpustat_svc.state.location import default_directory
from gpustat_svc.telemetry.query import MAX_SELECTORS
from gpustat_svc.telemetry.visibility import Rule
from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.config_pb2 import Runtime

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def setting(flag: str, **details: Any) -> Decorator:
    """Return an option that can also be set by the environment variable GPUSTAT_<OPTION>."""
    variable = "GPUSTAT_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **details)


def file_setting(flag: str, help: str) -> Decorator:
    """Return a `setting` whose value is the path of a file."""
    return setting(flag, type=values.path, metavar="FILE", help=help)


def address_setting(flag: str, help: str, **details: Any) -> Decorator:
    """Return a `setting` whose value is an `Address`."""
    return setting(flag, type=parse_address, metavar="ADDR", help=help, **details)


def _combine(*options: Decorator) -> Decorator:
    """Return one decorator that adds all the options, in this order in --help."""
    return lambda command: functools.reduce(lambda inner, add: add(inner), options[::-1], command)


json_option = click.option("--json", "as_json", is_flag=True, help="Print each response as JSON.")
log_option = setting(
    "--log-format", type=click.Choice(list(logs.FORMATS)), default="text", help="The log's format."
)

state_dir_option = setting(
    "--state-dir",
    type=values.path,
    metavar="DIR",
    help="Where faults, cordons and events are kept.  "
    "[default: $STATE_DIRECTORY, or ~/.local/state/gpustat-svc]",
)
kernel_log_option = setting(
    "--kernel-log",
    type=values.path,
    metavar="PATH",
    help="Also read XIDs from this device, file or FIFO.  [default: /dev/kmsg, if it can be read]",
)
devices_option = click.option(
    "--devices",
    type=values.devices,
    multiple=True,
    callback=values.flatten,
    metavar="LIST",
    help="Only these indices, UUIDs, PCI bus IDs, CDI names or replica IDs, such as 0,2.",
)

# These options reach the command under the names of the client's keyword arguments, so the command
# can collect them with ** and pass them on.
filter_options = _combine(
    devices_option,
    click.option(
        "--min-free",
        "min_free_bytes",
        type=parse_size,
        metavar="SIZE",
        help="Only GPUs with at least this much free memory, such as 8GiB.",
    ),
    click.option(
        "--max-utilization",
        "max_utilization_percent",
        type=click.IntRange(0, 100),
        metavar="PERCENT",
        help="Only GPUs with at most this utilization.",
    ),
    click.option("--healthy", "healthy_only", is_flag=True, help="Only healthy GPUs."),
    click.option(
        "--model",
        type=values.words,
        callback=lambda _context, _option, text: text or "",
        metavar="TEXT",
        help="Only GPUs whose name contains this, such as h100.",
    ),
)
demand_options = _combine(
    click.option(
        "--memory",
        "memory_bytes",
        type=values.memory,
        metavar="SIZE",
        help="The memory needed on each device, such as 8GiB.  [default: whole, idle devices]",
    ),
    click.option(
        "--gpus",
        "gpu_count",
        type=click.IntRange(1, MAX_SELECTORS),
        default=1,
        metavar="N",
        help="The number of distinct devices needed.",
    ),
    click.option("--spread", is_flag=True, help="Prefer the emptiest devices, not the fullest."),
    click.option("--allow-mig", is_flag=True, help="Accept a MIG device, when --gpus is 1."),
)

# These options reach the command under the names of NodeSettings' fields.
node_options = _combine(
    setting(
        "--visibility-rule",
        type=click.Choice(get_args(Rule)),
        default=NodeSettings.visibility_rule,
        help="Skip bad entries of CUDA_VISIBLE_DEVICES, or stop at the first as CUDA does.",
    ),
    setting(
        "--host-root",
        type=values.directory,
        metavar="DIR",
        help="Where the host's / is mounted. In a container, set it even if it is /.",
    ),
    setting(
        "--cdi-spec-dir",
        type=click.Path(path_type=Path, readable=False),
        multiple=True,
        metavar="DIR",
        help="A CDI spec directory. Repeatable; later ones win.  [default: /etc/cdi, /var/run/cdi]",
    ),
    setting(
        "--kubelet-socket",
        type=values.socket_path,
        metavar="PATH",
        help="The socket of the kubelet's PodResources API.  [default: the host's, if it exists]",
    ),
    file_setting(
        "--device-plugin-config",
        "The device plugin's config file, its ConfigMap (a manifest or a mount), or Helm values.",
    ),
    setting(
        "--ignore-pod",
        type=values.pod_pattern,
        multiple=True,
        metavar="PATTERN",
        help="Monitoring pods whose DRA claims hold no GPU, such as ops/agent-*. Repeatable.",
    ),
    setting("--device-plugin-config-key", metavar="KEY", help="Which named plugin config to use."),
    file_setting(
        "--node-labels",
        "key=value lines or a Node manifest.  [default: GPU Feature Discovery's, if it exists]",
    ),
)


def add_default_paths(settings: dict[str, Any]) -> None:
    """Set the state directory and the kernel log of a real node, unless they are given."""
    from gpustat_svc.sources import kernel_log

    settings["state_dir"] = settings["state_dir"] or default_directory(os.environ)
    host_root = settings["host_root"] or Path("/")
    settings["kernel_log"] = settings["kernel_log"] or kernel_log.default_path(host_root)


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
            command(servers=Servers(list(dict.fromkeys(server)), tls), **options)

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


def process_options(command: Command) -> Command:
    """Add --user and --idle-for, and pass the command a `processes` filter."""

    @click.option("--user", type=values.words, metavar="NAME", help="Only this user's processes.")
    @click.option(
        "--idle-for",
        type=values.time_span,
        metavar="DURATION",
        help="Only processes that have not computed for this long, such as 1h.",
    )
    @functools.wraps(command)
    def with_filter(user: str | None, idle_for: float | None, **options: Any) -> None:
        command(processes=ProcessFilter(user, idle_for), **options)

    return with_filter


def runtime_options(command: Command) -> Command:
    """Add the options that describe a container runtime, and pass the command a `runtime`."""

    @click.option(
        "--runtime", type=click.Choice(RUNTIMES), help="The container runtime.  [default: runc]"
    )
    @click.option("--runtime-release", metavar="RELEASE", help="runsc's release, e.g. 20260520.0")
    @click.option(
        "--supported-drivers",
        type=values.text_file,
        metavar="FILE",
        help="The output of `runsc nvproxy list-supported-drivers`, or - for stdin.",
    )
    @click.option("--rootfs-type", metavar="TYPE", help="Rootfs type; runsc skips hooks on erofs.")
    @functools.wraps(command)
    def with_runtime(runtime: str | None, **options: Any) -> None:
        names = ("runtime_release", "supported_drivers", "rootfs_type")
        release, drivers, rootfs_type = (valid_unicode(options.pop(name) or "") for name in names)
        if not runtime and (release or drivers or rootfs_type):
            raise click.UsageError("The other runtime options describe runsc: add --runtime runsc.")
        message = Runtime(name=runtime or "", release=release, rootfs_type=rootfs_type)
        message.supported_drivers.extend(drivers.split())
        command(runtime=message, **options)

    return with_runtime
