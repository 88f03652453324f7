"""The `ps-server` daemon. It has no public Python API: its surface is its flags and the proto.

Its folders, each of which imports only those below it:

    process/      the command line, and the process from binding to draining
    rpc/          the gRPC methods, tokens, and the bounds on calls and bytes
    feed/         subscriptions
    snapshots/    snapshots, their history, and rollback
    maintenance/  background work that removes rows and frees disk
    engine/       the committer, the log, the rows in memory and in RocksDB, and the changed ids
    state/        pure functions from a catalog and a request to a commit
    v1/           generated stubs of what is stored

`shard` puts them together for `rpc`. docs/architecture.md draws the threads.
"""

import os

import ps_core  # noqa: F401 - sets gRPC's environment, which must come before its import

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread a core, for nothing
