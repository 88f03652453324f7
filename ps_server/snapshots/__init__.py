"""Snapshots on this shard: storing them, taking them for trainers, and rolling back to one."""
