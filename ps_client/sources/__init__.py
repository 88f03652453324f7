"""One way to read any copy of a model, and one way to load that into a fleet.

source       `Source`, the interface: a pinned version, its tables, its rows, and its changes
fleet        a source on the shards, live or in a snapshot
edited       a snapshot, with the edits that were made from outside since
loader       writes any source to a fleet, as a run
replication  puts any source on shards as the same version, with its identity
residence    says whether a model is at home on a fleet, a mirror, or on the move

The source that reads a backup is `ps_client.backup.source`.
"""
