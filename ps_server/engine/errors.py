"""The errors that callers get when the disk is damaged or full, or the shard is stopping."""

from ps_core.errors import CorruptionError, ExhaustedError, PSError, UnavailableError


def damage_error(cause: object) -> CorruptionError:
    return CorruptionError(
        f"a data file is damaged ({cause}); restore a backup, or empty the data directory and "
        "let trainers send their tables again"
    )


def storage_error(cause: object) -> PSError:
    """The error for a failure that RocksDB or the operating system has reported."""
    if "Corruption" in str(cause):
        return damage_error(cause)
    return ExhaustedError(
        f"the server's disk failed or is full ({cause}); free some space, "
        "and restart the server if this lasts"
    )


def shutdown_error() -> UnavailableError:
    return UnavailableError("the server is shutting down")
