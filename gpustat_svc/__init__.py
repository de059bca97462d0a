"""A per-node gRPC service that tells the truth about NVIDIA GPUs.

The API is protos/, `gpustat_svc.v1`, `gpustat_svc.testing` and `gpustat_client`. The other modules
are internal. This one imports nothing, so that clients load the stubs without the server.
"""

__version__ = "0.3.0"
