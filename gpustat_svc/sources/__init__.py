"""Where readings come from: NVML in a child process, or the simulated node."""
