"""Generated from protos/gpustat_svc/kubelet. Internal."""
