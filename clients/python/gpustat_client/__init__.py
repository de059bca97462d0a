"""Clients of gpustat-svc. The names below are the API; the modules are internal.

with Client() as client:
    for gpu in client.snapshot().gpus:
        print(gpu.index, gpu.memory.free_bytes)
"""

from gpustat_client._async_client import AsyncClient
from gpustat_client._client import Client
from gpustat_client._errors import GpuStatsError
from gpustat_client._lease import HeldLease
from gpustat_client._tls import Tls

__all__ = ["AsyncClient", "Client", "GpuStatsError", "HeldLease", "Tls"]
