"""Snapshots kept in a bucket or a folder. docs/backup.md has the format.

A backup is one manifest, which names Parquet parts: its own, and those of the backup before it that
still hold. `archive` says why that is safe without a lock.
"""
