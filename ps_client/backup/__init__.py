"""A model's snapshots and labels, kept in a bucket or a folder. docs/backup.md has the format.

manifest   what one backup holds, and its JSON
archive    the numbered backups of one model, and why they need no lock
stores     a bucket or a folder, behind one interface
files      the Parquet parts of a table, with `arrow` for their columns and `verification`
source     reading a snapshot from a backup
combined   reading a version of the shards mostly from a backup's parts
standing   how a fleet's history relates to a backup's
stand_in   when a reader takes a backup in place of the shards
registry   which snapshots and labels the next backup holds
layers     which rows of a snapshot must be written
writer     taking a backup
watcher    taking backups whenever a model's history changes
"""
