"""One way to read any copy of a model, and one way to load that into a fleet.

source   `Source`, the interface: a pinned version, its tables, its rows, and its changes
fleet    a source on the shards, live or in a snapshot
loader   writes any source to a fleet

The source that reads a backup is `ps_client.backup.source`.
"""
