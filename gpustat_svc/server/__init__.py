"""Listeners and gRPC handlers. They translate, and leave every decision to the node."""
