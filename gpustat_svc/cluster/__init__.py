"""The programs that talk to the Kubernetes API. They are clients of the agents."""
