"""Where a trainer's memory goes."""
