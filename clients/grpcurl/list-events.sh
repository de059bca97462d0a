#!/bin/sh
# Prints the oldest 100 stored events. To go on, add their nextPageToken as "page_token".
exec grpcurl -plaintext -d '{"page_size": 100}' \
  "${GPUSTAT_SERVER:-127.0.0.1:50051}" gpustat_svc.v1.GpuStats/ListEvents
