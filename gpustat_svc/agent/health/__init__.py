"""Judges each GPU's health from its readings, XIDs and stored faults. See docs/health.md."""
