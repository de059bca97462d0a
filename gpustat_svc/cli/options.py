"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from gpustat_client import Client, Tls
from gpustat_svc.cdi import RUNTIMES
from gpustat_svc.cli import logs, values
from gpustat_svc.common.address import DEFAULT_ADDRESS, parse_address
from gpustat_svc.node.settings import NodeSettings
from gpustat_svc.telemetry.query import MAX_SELECTORS
from gpustat_svc.telemetry.visibility import Rule
from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.config_pb2 import Runtime

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def setting(flag: str, **details: Any) -> Decorator:
    """An option that is also GPUSTAT_<OPTION> in the environment."""
    variable = "GPUSTAT_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **details)


def file_setting(flag: str, help: str) -> Decorator:
    return setting(flag, type=values.path, metavar="FILE", help=help)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON each.")
log_option = setting(
    "--log-format", type=click.Choice(list(logs.FORMATS)), default="text", help="For stderr."
)


def tls_options(command: Command) -> Command:
    """Give the command a `tls` with which to call servers, or None."""

    @file_setting("--tls-ca", "The authority that signed the server's certificate.")
    @file_setting("--tls-cert", "This client's certificate, for mutual TLS.")
    @file_setting("--tls-key", "Its key.")
    @setting("--tls-server-name", metavar="NAME", help="The name in the server's certificate.")
    @functools.wraps(command)
    def with_tls(**options: Any) -> None:
        tls = {name: options.pop(f"tls_{name}") for name in ("ca", "cert", "key", "server_name")}
        command(tls=Tls(**tls) if any(tls.values()) else None, **options)

    return with_tls


def client_options(command: Command) -> Command:
    """Give the command a `client`."""

    @setting(
        "--server",
        type=lambda text: str(parse_address(text)),
        default=DEFAULT_ADDRESS,
        metavar="ADDR",
        help="host:port or unix:PATH.",
    )
    @tls_options
    @functools.wraps(command)
    def with_client(server: str, tls: Tls | None, **options: Any) -> None:
        try:
            client = Client(server, tls=tls)
        except ValueError as error:
            raise click.UsageError(str(error)) from error
        with client:
            command(client=client, **options)

    return with_client


def filter_options(command: Command) -> Command:
    """Give the command a `selection`: keyword arguments for the client's methods."""

    @click.option(
        "--devices",
        type=values.devices,
        multiple=True,
        metavar="LIST",
        help="Only these indices, UUIDs, PCI bus IDs, CDI names or replica IDs, such as 0,2.",
    )
    @click.option(
        "--min-free",
        type=values.size,
        metavar="SIZE",
        help="Only with this much free, such as 8GiB.",
    )
    @click.option(
        "--max-utilization",
        type=click.IntRange(0, 100),
        metavar="PERCENT",
        help="Only if at most this busy.",
    )
    @click.option("--healthy", is_flag=True, help="Only healthy GPUs.")
    @functools.wraps(command)
    def with_selection(**options: Any) -> None:
        selection = {
            "devices": [entry for entries in options.pop("devices") for entry in entries],
            "min_free_bytes": options.pop("min_free"),
            "max_utilization_percent": options.pop("max_utilization"),
            "healthy_only": options.pop("healthy"),
        }
        command(selection=selection, **options)

    return with_selection


def demand_options(command: Command) -> Command:
    """Give the command a `demand`: keyword arguments for the client's methods."""

    @click.option(
        "--memory",
        type=values.memory,
        metavar="SIZE",
        help="Needed on each device, such as 8GiB.  [default: whole, idle devices]",
    )
    @click.option(
        "--gpus",
        type=click.IntRange(1, MAX_SELECTORS),
        default=1,
        metavar="N",
        help="How many distinct devices.",
    )
    @click.option("--spread", is_flag=True, help="Prefer the emptiest devices, not the fullest.")
    @click.option("--allow-mig", is_flag=True, help="A MIG device will do, if one is all it needs.")
    @functools.wraps(command)
    def with_demand(
        memory: int | None, gpus: int, spread: bool, allow_mig: bool, **options: Any
    ) -> None:
        demand = {
            "memory_bytes": memory,
            "gpu_count": gpus,
            "spread": spread,
            "allow_mig": allow_mig,
        }
        command(demand=demand, **options)

    return with_demand


def node_options(command: Command) -> Command:
    """Give the command the fields of NodeSettings that say what this node looks like."""
    options = [
        setting(
            "--visibility-rule",
            type=click.Choice(get_args(Rule)),
            default=NodeSettings.visibility_rule,
            help="Skip bad entries of CUDA_VISIBLE_DEVICES, or do as CUDA does.",
        ),
        setting(
            "--host-root",
            type=values.directory,
            metavar="DIR",
            help="Where the host's / is. In a container, say so even if it is /.",
        ),
        setting(
            "--cdi-spec-dir",
            type=click.Path(path_type=Path, readable=False),
            multiple=True,
            metavar="DIR",
            help="Repeat it for more; later ones win.  [default: /etc/cdi, /var/run/cdi]",
        ),
        setting(
            "--kubelet-socket",
            type=values.socket_path,
            metavar="PATH",
            help="Of its PodResources API.  [default: the host's, if there is one]",
        ),
        file_setting("--device-plugin-config", "Bare, a ConfigMap or its mount, or Helm values."),
        setting("--device-plugin-config-key", metavar="KEY", help="Which of its configs to use."),
        setting(
            "--node-labels",
            type=values.path,
            metavar="FILE",
            help="key=value lines, or a Node.  [default: GPU Feature Discovery's, if there]",
        ),
    ]
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def runtime_options(command: Command) -> Command:
    """Give the command a `runtime`."""

    @click.option(
        "--runtime", type=click.Choice(RUNTIMES), help="The container runtime.  [default: runc]"
    )
    @click.option("--runtime-release", metavar="RELEASE", help="Of runsc, such as 20260520.0.")
    @click.option(
        "--supported-drivers",
        type=values.text_file,
        metavar="FILE",
        help="The output of `runsc nvproxy list-supported-drivers`, or - for stdin.",
    )
    @click.option(
        "--rootfs-type", metavar="TYPE", help="Such as erofs, on which runsc skips hooks."
    )
    @functools.wraps(command)
    def with_runtime(runtime: str | None, **options: Any) -> None:
        release, drivers, rootfs_type = (
            valid_unicode(options.pop(name) or "")
            for name in ("runtime_release", "supported_drivers", "rootfs_type")
        )
        if not runtime and (release or drivers or rootfs_type):
            raise click.UsageError("The other runtime options describe runsc: add --runtime runsc.")
        message = Runtime(
            name=runtime or "",
            release=release,
            supported_drivers=drivers.split(),
            rootfs_type=rootfs_type,
        )
        command(runtime=message, **options)

    return with_runtime
