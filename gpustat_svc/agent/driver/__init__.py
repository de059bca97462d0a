"""The sources of readings: NVML in a child process, or the simulated node."""
