"""The `gpustat-svc` command: its options, its subcommands and their output."""

import os

# gRPC's C core logs straight to stderr, in its own format, unless this variable is set before gRPC
# is imported: https://github.com/grpc/grpc/issues/6548
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
