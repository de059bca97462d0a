"""The `gpustat-svc` command: options, commands and their rendering."""

import os

# gRPC's C core writes lines of its own to stderr, amid ours. It reads this when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
