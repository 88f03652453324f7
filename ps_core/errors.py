"""Every error that the project raises on purpose, with the gRPC status that carries it."""

from collections.abc import Collection
from typing import ClassVar


class PSError(Exception):
    """The base of all our errors. If `transient`, the same call may succeed later."""

    status: ClassVar[str] = "INTERNAL"
    transient: ClassVar[bool] = False


class InvalidInputError(PSError, ValueError):
    """A name, shape, type, id or size is wrong. Nothing was changed."""

    status = "INVALID_ARGUMENT"


class NotFoundError(PSError, LookupError):
    """There is no such table or snapshot."""

    status = "NOT_FOUND"


class ConflictError(PSError, ValueError):
    """A table, snapshot or model of that name exists and differs."""

    status = "ALREADY_EXISTS"


class AccessDeniedError(PSError):
    """The token's role does not allow the call."""

    status = "PERMISSION_DENIED"


class UnauthenticatedError(AccessDeniedError):
    """The token is missing or unknown."""

    status = "UNAUTHENTICATED"


class WrongShardError(PSError):
    """A call reached a shard that does not hold its rows."""

    status = "FAILED_PRECONDITION"


class FencedError(PSError):
    """Another run has taken over, or the model was rolled back. This run may not write."""

    status = "FAILED_PRECONDITION"


class MovedError(PSError):
    """The model has moved to another fleet. A `Client` looks for it there from now on."""

    status = "FAILED_PRECONDITION"
    transient = True

    def __init__(self, message: str, address: str = "") -> None:
        super().__init__(message)
        self.address = address
        """Some shards of the new fleet, with commas between."""


class NotReadyError(PSError):
    """The model is loading, still changing or being rolled back, or a shard has lost history."""

    status = "ABORTED"
    transient = True


class TableBusyError(PSError):
    """Another run holds the lease on a table."""

    status = "ABORTED"
    transient = True


class UnavailableError(PSError, ConnectionError):
    """A server cannot be reached, or did not answer in time."""

    status = "UNAVAILABLE"
    transient = True


class ExhaustedError(PSError):
    """The server is out of disk space, or at its limit of writers or subscribers."""

    status = "RESOURCE_EXHAUSTED"
    transient = True


class CorruptionError(PSError):
    """Stored data failed its checksum, or is not what it should be."""

    status = "DATA_LOSS"


class DataLostError(PSError):
    """A server lost acknowledged rows that the writer cannot read again."""


class BacklogFullError(PSError):
    """The writer has no room for these rows and took none of them."""

    transient = True


class FlushTimeoutError(PSError, TimeoutError):
    """The deadline passed with changes unsent. An open writer keeps trying."""

    transient = True


class NonFiniteError(PSError):
    """Rows hold NaN or infinity, so the server keeps their last good values."""

    def __init__(self, message: str, ids: dict[str, list[int]] | None = None) -> None:
        super().__init__(message)
        self.ids = ids or {}
        """By table, the first ids that were refused."""


def lost_history(model: str, shard: str, tables: Collection[str]) -> NotReadyError:
    """The error for a shard whose disk was wiped or put back from a copy."""
    return NotReadyError(
        f"{shard} has lost history of model {model!r}, in {len(tables)} tables such as "
        f"{min(tables)!r}: its data is gone, or older than the other shards'. A running trainer "
        "refills it. Without one, use `ps-inspect recover` with a backup, or `rollback` to a "
        "snapshot that it still has, or `accept-loss` to go on with the rows that are there"
    )
