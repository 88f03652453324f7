"""What is behind a `Writer`. A change waits in its shard's queue, joins a round, is put into a
batch, and leaves by that shard's link. docs/architecture.md draws the threads."""
