#!/bin/sh
# The server's settings, and which GPUs it shows.
exec grpcurl -plaintext "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/GetConfig
