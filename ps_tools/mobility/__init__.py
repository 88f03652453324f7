"""Keeping a model's snapshots and labels on other shards than those that took them.

mirror    keeps another fleet's copy of a model up to date
move      mirrors a model, and then sends its clients to the copy
recovery  refills from a backup what shards have lost
watch     mirrors whenever a source changes
"""
