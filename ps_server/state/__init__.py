"""What a shard knows and decides: pure functions from a catalog and a request to a commit."""
