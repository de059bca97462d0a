"""A per-node gRPC service that tells the truth about NVIDIA GPUs.

The API is protos/, `gpustat_svc.v1` and `gpustat_client`; the other modules are internal.
This one imports nothing, so that clients load the stubs without the server.
"""

__version__ = "0.1.0"
