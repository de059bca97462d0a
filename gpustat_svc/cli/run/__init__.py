"""The `run` command: which devices its caller may use, the lease, and the child that it is for."""
