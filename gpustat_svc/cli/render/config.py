"""Renders the output of `config`. The `doctor` report reuses its rows."""

from collections.abc import Iterable, Iterator

from rich.console import Group
from rich.text import Text

from gpustat_svc.agent.tenants.replicas.report import SOURCE_NAMES, STRATEGY_NAMES
from gpustat_svc.cli.render import cells
from gpustat_svc.model.findings import all_findings
from gpustat_svc.v1.config_pb2 import Cdi, GpuFiltering, HealthMonitoring, Server, TimeSlicing
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse

# Each row is a label and its value.
Rows = Iterator[tuple[str, str]]


def config_view(config: GetConfigResponse) -> Group:
    """Return the server's settings, visibility, CDI and time-slicing state, then its findings."""
    rows = [*_server_rows(config.server), *health_rows(config.health)]
    rows += [
        *filtering_rows(config.gpu_filtering),
        *cdi_rows(config.cdi),
        *sharing_rows(config.time_slicing),
    ]
    table = cells.key_value_table(rows)
    findings = [cells.finding(finding) for finding in all_findings(config)]
    return Group(table, Text(), *findings) if findings else Group(table)


def health_rows(health: HealthMonitoring) -> Rows:
    yield "State directory", health.state_dir or "none, so a restart forgets faults and events"
    yield "Kernel log", health.kernel_log or "not read"


def filtering_rows(filtering: GpuFiltering) -> Rows:
    """Yield the visibility variables, and the GPUs that they leave visible."""
    is_set = filtering.HasField("cuda_visible_devices")
    yield "CUDA_VISIBLE_DEVICES", repr(filtering.cuda_visible_devices) if is_set else "not set"
    if filtering.HasField("total_system_gpus"):
        counts = f"{filtering.visible_gpu_count} of {filtering.total_system_gpus}"
        yield "Visible GPUs", f"{_format_ids(filtering.visible_gpu_ids)} ({counts})"
        yield "A CUDA program sees", _format_ids(filtering.cuda_gpu_ids)
    else:
        yield "Visible GPUs", cells.UNKNOWN
    if filtering.HasField("nvidia_visible_devices"):
        value = filtering.nvidia_visible_devices
        yield "NVIDIA_VISIBLE_DEVICES", f"{value!r} (applied by the container runtime)"


def cdi_rows(cdi: Cdi) -> Rows:
    """Yield the CDI spec directories, and each spec with its device names."""
    yield "CDI directories", ", ".join(cdi.spec_dirs)
    for spec in cdi.specs:
        yield "CDI spec", f"{spec.path} ({'not loaded' if spec.error else spec.kind})"
        names = [d.name.partition("=")[2] for d in cdi.devices if d.spec_path == spec.path]
        # A spec usually lists each GPU twice, by index and by UUID. The UUIDs are only counted.
        short = [name for name in names if not name.startswith(("GPU-", "MIG-"))] or names
        if names:
            more = f", and {len(names) - len(short)} by UUID" if short != names else ""
            yield "  its devices", ", ".join(short) + more


def sharing_rows(state: TimeSlicing) -> Rows:
    """Yield the sharing strategy and its source, the device counts, and each resource."""
    if not state.source:
        yield "Sharing", cells.UNKNOWN
        return
    strategy = STRATEGY_NAMES.get(state.strategy, "yes" if state.active else "none")
    yield "Sharing", f"{strategy}, according to {SOURCE_NAMES.get(state.source, 'the server')}"
    if state.HasField("advertised_device_count"):
        counts = f"{state.advertised_device_count}, on {state.physical_gpu_count} physical"
        yield "Advertised devices", counts
    for resource in state.resources:
        devices = len(resource.uuids) or "each"
        yield "Resource", f"{resource.name}: {devices} x {resource.replica_count}"


def _server_rows(server: Server) -> Rows:
    yield "Version", server.version
    yield "Started", f"{server.start_time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC"
    yield "Listening on", ", ".join(server.listen_addresses)
    yield "Readings", "simulated" if server.simulated else "none" if server.findings else "NVML"
    yield "Poll interval", f"{server.poll_interval.ToNanoseconds() / 1e9:g}s"


def _format_ids(ids: Iterable[int]) -> str:
    return ", ".join(map(str, ids)) or "none"
