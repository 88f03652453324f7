"""Work that takes long: snapshots, cuts, rollbacks, sweeps, and freeing what has been dropped."""
