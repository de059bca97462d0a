"""Clients of gpustat-svc. The names below are the API; the modules are internal.

with Client() as client:
    for gpu in client.snapshot().gpus:
        print(gpu.index, gpu.memory.free_bytes)
"""

from gpustat_client.async_client import AsyncClient
from gpustat_client.client import Client
from gpustat_client.errors import GpuStatsError
from gpustat_client.lease import HeldLease
from gpustat_client.tls import Tls

__all__ = ["AsyncClient", "Client", "GpuStatsError", "HeldLease", "Tls"]
