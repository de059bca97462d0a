"""Builds JSON responses for clients of the GPU Statistics Server.

That server is in https://github.com/advancedlogic/gpu_dispatcher. Its clients require numbers, and
choose the least loaded GPU. So on these routes only, a percentage is reported as 100 if it is
unknown or if the GPU should get no work.
"""

from datetime import timezone
from typing import Any

from gpustat_svc._base.address import Address, TcpAddress
from gpustat_svc.agent.api.http.fields import field_value
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.model.devices import is_usable
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.snapshot_pb2 import Gpu

Json = dict[str, Any]

FULL = 100.0  # The percentage that keeps clients from choosing a GPU.


def count(publication: Publication) -> Json:
    """Return the body of /gpu/count."""
    return {"gpu_count": len(publication.gpus), **_timestamp(publication)}


def stats(publication: Publication) -> Json:
    """Return the body of /gpu/stats."""
    return {**count(publication), "gpus": [_gpu_stats(gpu) for gpu in publication.gpus]}


def summary(publication: Publication) -> Json:
    """Return the body of /gpu/summary."""
    gpus = publication.gpus
    total = sum(gpu.memory.total_bytes >> 20 for gpu in gpus)
    used = sum(gpu.memory.used_bytes >> 20 for gpu in gpus)
    loads = [_utilization_percent(gpu) for gpu in gpus]
    return {
        **count(publication),
        "total_memory_mb": total,
        "total_used_memory_mb": used,
        "total_memory_usage_percent": round(100 * used / total, 2) if total else FULL,
        "average_utilization_percent": round(sum(loads) / len(loads), 2) if loads else FULL,
        "gpus_summary": [_gpu_summary(gpu) for gpu in gpus],
    }


def health(publication: Publication) -> Json:
    """Return the body of /health. `nvidia_smi_available` is whether the driver can be read."""
    if publication.error_code:
        return {"status": "unhealthy", "nvidia_smi_available": False, **failure(publication)}
    return {"status": "healthy", "nvidia_smi_available": True, **_timestamp(publication)}


def failure(publication: Publication) -> Json:
    """Return the body of a 503 response during a driver outage."""
    error = publication.header.error
    return {"error": f"{error.code}: {error.message} {error.fix}", **_timestamp(publication)}


def config(address: Address, interval: float, filtering: GpuFiltering) -> Json:
    """Return the body of /config."""
    host, port = address if isinstance(address, TcpAddress) else (str(address), 0)
    return {
        "server": {"host": host, "port": port},
        "monitoring": {"refresh_interval": interval},
        "gpu_filtering": {
            "cuda_visible_devices": field_value(filtering, "cuda_visible_devices"),
            "visible_gpu_ids": [*filtering.visible_gpu_ids] if filtering.filtering_active else None,
            "filtering_active": filtering.filtering_active,
            "total_system_gpus": field_value(filtering, "total_system_gpus"),
            "visible_gpu_count": field_value(filtering, "visible_gpu_count"),
        },
    }


def _timestamp(publication: Publication) -> Json:
    """Return the sample time, and a `simulated` key if the node is. Clients ignore extra keys."""
    sample_time = publication.header.sample_time.ToDatetime(timezone.utc)
    keys: Json = {"timestamp": sample_time.isoformat(timespec="microseconds")}
    return keys | {"simulated": True} if publication.header.simulated else keys


def _gpu_stats(gpu: Gpu) -> Json:
    return {
        **_identity(gpu),
        "memory": {
            "total_mb": gpu.memory.total_bytes >> 20,
            "used_mb": gpu.memory.used_bytes >> 20,
            "free_mb": gpu.memory.free_bytes >> 20,
            "usage_percent": _memory_percent(gpu),
        },
        "utilization_percent": _utilization_percent(gpu),
        "temperature_c": field_value(gpu, "thermal.gpu_celsius"),
        "power": {
            "draw_w": field_value(gpu, "power.draw_watts"),
            "limit_w": field_value(gpu, "power.limit_watts"),
        },
    }


def _gpu_summary(gpu: Gpu) -> Json:
    memory, utilization = _memory_percent(gpu), _utilization_percent(gpu)
    return {**_identity(gpu), "memory_usage_percent": memory, "utilization_percent": utilization}


def _identity(gpu: Gpu) -> Json:
    """Return a GPU's index and name. Clients require a name that is not empty."""
    return {"gpu_id": gpu.index, "name": gpu.name.strip() or "Unknown"}


def _memory_percent(gpu: Gpu) -> float:
    used, total = gpu.memory.used_bytes, gpu.memory.total_bytes
    return round(100 * used / total, 2) if total and is_usable(gpu) else FULL


def _utilization_percent(gpu: Gpu) -> float:
    known = gpu.utilization.HasField("gpu_percent")
    return float(gpu.utilization.gpu_percent) if known and is_usable(gpu) else FULL
