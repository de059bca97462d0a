"""How the GPUs are advertised to Kubernetes, and which pods hold their replicas."""
