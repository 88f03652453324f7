"""Reads across a fleet: split by size and shard on the way out, put in order on the way back."""
