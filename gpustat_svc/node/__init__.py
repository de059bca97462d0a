"""One node's snapshots and config, whatever transport asks for them."""
