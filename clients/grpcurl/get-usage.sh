#!/bin/sh
# Prints each user's GPU-hours in the last 30 days. "start_time" and "end_time" choose another period.
exec grpcurl -plaintext -d '{"group_by": "USAGE_GROUP_USER"}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/GetUsage
