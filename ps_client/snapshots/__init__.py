"""Snapshots across a fleet: taking, listing and labelling them, and rolling back to one."""
