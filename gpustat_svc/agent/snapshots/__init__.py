"""The steps from a reading to the bytes that callers receive. `agent.pipeline` runs them."""
