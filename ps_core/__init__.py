"""What client and server share. Programs import its public names from `ps_client`."""

import os

# gRPC's fork handlers wait for calls to end, and a write stream never does, so a DataLoader that
# forks its workers could hang in them. Forked children never use our channels and need no handlers.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# gRPC's own log would repeat, on stderr, failures that we report as errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
