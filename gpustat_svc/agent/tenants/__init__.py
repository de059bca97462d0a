"""Who shares the GPUs: `replicas` has Kubernetes' view, and `attribution` that of each process."""
