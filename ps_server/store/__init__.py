"""A shard's storage. A row goes to the change log, then the hot rows, then RocksDB."""
