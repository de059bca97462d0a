#!/bin/sh
# Prints SERVING only while the driver can be read. Omit the service for a liveness check.
exec grpcurl -plaintext -d '{"service": "gpustat_svc.v1.GpuStats"}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" grpc.health.v1.Health/Check
