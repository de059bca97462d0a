"""Code that the server and `gpustat_client` share. It must stay light and portable."""
