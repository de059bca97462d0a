"""The way from NVML to a reading. docs/architecture.md describes its parts."""
