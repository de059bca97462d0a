"""Reading files that others wrote: under a host root, within limits, and off the event loop."""
