"""The server's settings and filtering state, then whatever it has found wrong."""

from collections.abc import Iterable

from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.v1.config_pb2 import GpuFiltering, Server
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse


def config_view(config: GetConfigResponse) -> Group:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in (
        _server_rows(config.server) | _filtering_rows(config.gpu_filtering)
    ).items():
        table.add_row(label, text(value))
    findings = [cells.finding(f) for f in (*config.server.findings, *config.gpu_filtering.findings)]
    return Group(table, Text(), *findings) if findings else Group(table)


def _server_rows(server: Server) -> dict[str, str]:
    readings = "simulated" if server.simulated else "unavailable" if server.findings else "NVML"
    return {
        "Version": server.version,
        "Started": f"{server.start_time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC",
        "Listening on": ", ".join(server.listen_addresses),
        "Readings": readings,
        "Poll interval": f"{server.poll_interval.ToNanoseconds() / 1e9:g}s",
    }


def _filtering_rows(filtering: GpuFiltering) -> dict[str, str]:
    rows = {"CUDA_VISIBLE_DEVICES": "not set", "Visible GPUs": cells.UNKNOWN}
    if filtering.HasField("cuda_visible_devices"):
        rows["CUDA_VISIBLE_DEVICES"] = repr(filtering.cuda_visible_devices)
    if filtering.HasField("total_system_gpus"):
        counts = f"{filtering.visible_gpu_count} of {filtering.total_system_gpus}"
        rows["Visible GPUs"] = f"{_ids(filtering.visible_gpu_ids)} ({counts})"
        rows["A CUDA program sees"] = _ids(filtering.cuda_gpu_ids)
    if filtering.HasField("nvidia_visible_devices"):
        value = filtering.nvidia_visible_devices
        rows["NVIDIA_VISIBLE_DEVICES"] = f"{value!r} (applied by the container runtime)"
    return rows


def _ids(ids: Iterable[int]) -> str:
    return ", ".join(map(str, ids)) or "none"
