"""Python clients for gpustat-svc, the per-node gRPC service for NVIDIA GPUs.

    with Client() as client:
        for gpu in client.snapshot().gpus:
            print(gpu.index, gpu.memory.free_bytes)

The names in `__all__` are the public API. Results are the protobuf messages in `gpustat_svc.v1`.
"""

from gpustat_client._async_client import AsyncClient
from gpustat_client._client import Client
from gpustat_client._errors import GpuStatsError
from gpustat_client._lease import HeldLease
from gpustat_client._tls import Tls

__all__ = ["AsyncClient", "Client", "GpuStatsError", "HeldLease", "Tls"]
