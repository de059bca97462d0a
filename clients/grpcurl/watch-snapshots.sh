#!/bin/sh
# Prints every GPU's health now, whenever it changes, and every 30 s as a heartbeat.
exec grpcurl -plaintext -d '{"fields": ["health"], "changes_only": true}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/WatchSnapshots
