"""The agent: the server that runs on each GPU node. Start reading at `pipeline`."""
