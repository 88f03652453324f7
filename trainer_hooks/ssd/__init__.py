"""Tables that live in RocksDB on the trainer's disk. Import their names from `trainer_hooks`.

From the bottom up: `keyspace` keeps records in RocksDB and `database` owns the directory. `kvdb`
offers those to users. `slots` and `cache` keep rows in a TBE, `retention` admits and expires them,
and `bags` is the module that trains them. `owner` is what `kvdb` and `bags` share.
"""
