"""The routes of `--http`: Prometheus metrics, and the GPU Statistics Server's JSON routes."""
