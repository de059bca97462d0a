#!/bin/sh
# Prints what a CDI device would add to a container under gVisor, and what would go wrong.
exec grpcurl -plaintext -d '{
  "devices": ["nvidia.com/gpu=0"],
  "runtime": {"name": "runsc", "release": "20260413.0"}
}' "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/PreviewInjection
