"""What client and server share. Programs import its public names from `ps_client`.

batch, schema, arrays       rows, tables and element types
wire, framing, v1/          those as protobuf messages, and the generated stubs
placement, digest, keys     an id's shard, a row's hash and its key in RocksDB
quantize, row_loops         rows as float16, int8 or int4
names, module_names         what a table may be called, and what a model's tensors are called
key_tables, tags, releases  text keys, a snapshot's tags, and which of a label's targets are kept
errors, limits              what is refused, and past which sizes
id_map, jit                 a hash map for arrays of ids, and compiling loops with Numba
delimited                   a reader of CSV and its like
torch_versions              the tested versions of torch, TorchRec and FBGEMM
files, units, backoff       durable renames, sizes as people write them, and pauses between retries
logs, metrics, version      logging, Prometheus and --version, for every process
"""

import os

# gRPC's fork handlers wait for calls to end, and a write stream never does, so a DataLoader that
# forks its workers could hang in them. Forked children never use our channels and need no handlers.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# gRPC's own log would repeat, on stderr, failures that we report as errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
