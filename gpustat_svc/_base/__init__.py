"""What `gpustat_client` ships besides the stubs. It must stay light and portable."""
