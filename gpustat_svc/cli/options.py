"""Groups of options that several commands share, as decorators."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from gpustat_svc._base.address import parse_address
from gpustat_svc._base.quantities import parse_duration, parse_size
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.cdi import RUNTIMES
from gpustat_svc.agent.driver.table import CAN_BE_DISABLED
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.query import MAX_SELECTORS
from gpustat_svc.agent.store.location import default_directory
from gpustat_svc.cli import logs, values
from gpustat_svc.model.visibility import Rule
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


def span_or_zero(text: str) -> float:
    """Return the seconds in a duration of up to a year, which may be zero."""
    return parse_duration(text, 0, values.MAX_SPAN_SECONDS)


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
expect_gpus_option = setting(
    "--expect-gpus",
    type=click.IntRange(min=1),
    metavar="N",
    help="Report GPU_MISSING if NVML lists fewer GPUs than this, hidden ones included.",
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
        "--disable-sampler",
        type=click.Choice(CAN_BE_DISABLED, case_sensitive=False),
        multiple=True,
        metavar="NAME",
        help=f"Never run this sampler. Repeatable. One of: {', '.join(CAN_BE_DISABLED)}.",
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
    from gpustat_svc.agent.health import log_reader

    settings["state_dir"] = settings["state_dir"] or default_directory(os.environ)
    host_root = settings["host_root"] or Path("/")
    settings["kernel_log"] = settings["kernel_log"] or log_reader.default_path(host_root)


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
