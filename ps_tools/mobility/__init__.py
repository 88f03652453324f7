"""Keeping a model's snapshots and labels on other shards than those that took them.

copy      copies a model with the snapshots that `resume` needs
mirror    keeps another fleet's copy of a model up to date
move      mirrors a model, and then sends its clients to the copy
recovery  refills from a backup what shards have lost
releases  trims labels to the snapshots that a copy has
watch     mirrors whenever a source changes
"""
