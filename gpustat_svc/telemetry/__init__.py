"""The steps from a reading to the bytes that callers receive. `node.pipeline` runs them."""
