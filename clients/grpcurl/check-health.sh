#!/bin/sh
# SERVING only while the driver can be read. Leave the service out to ask if the server is alive.
exec grpcurl -plaintext -d '{"service": "gpustat_svc.v1.GpuStats"}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" grpc.health.v1.Health/Check
