"""The child process that calls NVML. The server imports nothing from this package."""
