"""The `ps-server` daemon. It has no public Python API: its surface is its flags and the proto."""

import os

import ps_core  # noqa: F401 - sets gRPC's environment, which must come before its import

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread a core, for nothing
