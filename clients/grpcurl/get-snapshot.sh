#!/bin/sh
# Takes a new reading, and prints the name and free memory of each healthy GPU with 8 GiB free.
exec grpcurl -plaintext -d '{
  "filter": {"healthy_only": true, "min_free_bytes": 8589934592},
  "fields": ["name", "memory.free_bytes"],
  "max_age": "0s"
}' "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/GetSnapshot
