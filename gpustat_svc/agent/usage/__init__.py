"""Counts the GPU time of each user and namespace, as docs/usage.md says. Start at `meter.py`."""
