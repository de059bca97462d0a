"""The child process that reads NVML. Nothing here is imported by the server."""
