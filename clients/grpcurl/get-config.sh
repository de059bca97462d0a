#!/bin/sh
# Prints the server's settings, and which GPUs are visible to it.
exec grpcurl -plaintext "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/GetConfig
