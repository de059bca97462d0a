"""Reads the host's files and /proc, which a container sees under a mount point."""
