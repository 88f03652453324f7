"""Background work: sweeping rows that a load left out, and freeing the disk of dropped tables."""
