#!/bin/sh
# Prints events as they happen. To go on after a break, add the last resumeToken as "resume_token".
exec grpcurl -plaintext -d '{}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/WatchEvents
