"""What `--http` serves: Prometheus metrics, and the GPU Statistics Server's JSON routes."""
