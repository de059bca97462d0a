"""The `watch` command: a full-screen display on a terminal, and a stream into a pipe."""
