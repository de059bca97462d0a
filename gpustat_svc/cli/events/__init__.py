"""The `events` command: it lists events, follows them, and posts them to a webhook."""
