#!/bin/sh
# Asks whether two GPUs have 16 GiB available each, and prints a verdict for every GPU.
exec grpcurl -plaintext -d '{"demand": {"memory_bytes": 17179869184, "gpu_count": 2}}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/FindFit
