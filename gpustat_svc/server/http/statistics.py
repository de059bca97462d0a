"""The JSON of the GPU Statistics Server (advancedlogic/gpu_dispatcher), for its clients.

They need numbers, and pick the GPU with the lowest. So here, unlike everywhere else, a percentage
that is unknown, or of a GPU that should get no work, is 100.
"""

from datetime import timezone
from typing import Any

from gpustat_svc.common.address import Address, TcpAddress
from gpustat_svc.model.devices import is_usable
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.snapshot_pb2 import Gpu

Json = dict[str, Any]

FULL = 100.0


def count(publication: Publication) -> Json:
    return {"gpu_count": len(publication.gpus), **_stamp(publication)}


def stats(publication: Publication) -> Json:
    gpus = [
        {
            **_identity(gpu),
            "memory": {
                "total_mb": gpu.memory.total_bytes >> 20,
                "used_mb": gpu.memory.used_bytes >> 20,
                "free_mb": gpu.memory.free_bytes >> 20,
                "usage_percent": _memory_percent(gpu),
            },
            "utilization_percent": _utilization_percent(gpu),
            "temperature_c": _or_null(gpu.thermal, "gpu_celsius"),
            "power": {
                "draw_w": _or_null(gpu.power, "draw_watts"),
                "limit_w": _or_null(gpu.power, "limit_watts"),
            },
        }
        for gpu in publication.gpus
    ]
    return {**count(publication), "gpus": gpus}


def summary(publication: Publication) -> Json:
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
        "gpus_summary": [
            {
                **_identity(gpu),
                "memory_usage_percent": _memory_percent(gpu),
                "utilization_percent": load,
            }
            for gpu, load in zip(gpus, loads, strict=True)
        ],
    }


def health(publication: Publication) -> Json:
    if publication.error_code:
        return {"status": "unhealthy", "nvidia_smi_available": False, **failure(publication)}
    return {"status": "healthy", "nvidia_smi_available": True, **_stamp(publication)}


def failure(publication: Publication) -> Json:
    error = publication.header.error
    return {"error": f"{error.code}: {error.message} {error.fix}", **_stamp(publication)}


def config(address: Address, interval: float, filtering: GpuFiltering) -> Json:
    host, port = address if isinstance(address, TcpAddress) else (str(address), 0)
    return {
        "server": {"host": host, "port": port},
        "monitoring": {"refresh_interval": interval},
        "gpu_filtering": {
            "cuda_visible_devices": _or_null(filtering, "cuda_visible_devices"),
            "visible_gpu_ids": [*filtering.visible_gpu_ids] if filtering.filtering_active else None,
            "filtering_active": filtering.filtering_active,
            "total_system_gpus": _or_null(filtering, "total_system_gpus"),
            "visible_gpu_count": _or_null(filtering, "visible_gpu_count"),
        },
    }


def _stamp(publication: Publication) -> Json:
    """Made-up figures say so. Clients pass over a key that they do not know."""
    taken = publication.header.sample_time.ToDatetime(timezone.utc)
    stamp: Json = {"timestamp": taken.isoformat(timespec="microseconds")}
    return stamp | {"simulated": True} if publication.header.simulated else stamp


def _identity(gpu: Gpu) -> Json:
    return {"gpu_id": gpu.index, "name": gpu.name.strip() or "Unknown"}  # It must not be empty.


def _memory_percent(gpu: Gpu) -> float:
    used, total = gpu.memory.used_bytes, gpu.memory.total_bytes
    return round(100 * used / total, 2) if total and is_usable(gpu) else FULL


def _utilization_percent(gpu: Gpu) -> float:
    known = gpu.utilization.HasField("gpu_percent")
    return float(gpu.utilization.gpu_percent) if known and is_usable(gpu) else FULL


def _or_null(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
