"""Parses YAML and JSON as the Go programs that consume them do, within size limits."""
