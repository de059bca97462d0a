#!/bin/sh
# Waits for 8 GiB on one GPU, and keeps it reserved until this is interrupted.
exec grpcurl -plaintext -d '{
  "demand": {"memory_bytes": 8589934592},
  "holder": "grpcurl",
  "wait": true
}' "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/HoldLease
