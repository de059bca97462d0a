"""The agent's gRPC and HTTP endpoints. They decode requests, and leave all decisions to `Node`."""
