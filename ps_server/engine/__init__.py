"""Where commits go: the log, the hot rows, RocksDB and the changed ids."""
