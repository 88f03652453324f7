"""Where a Write stream meets the side calls that carry its large batches.

Without window probing, gRPC lets a call bring about 1 MiB a round trip, and only while the server
is reading it. A larger window would let every waiting call bring that much unasked. Several calls
that are read at once, each within the budget, fill a long link and keep that bound.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ps_core.errors import InvalidInputError, UnavailableError
from ps_server.rpc.bounds import Context, start_read

TICKET_BYTES = 16


@dataclass
class _Meeting:
    present: set[str] = field(default_factory=set)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    data: bytes | None = None


class SideCalls:
    """It belongs to the event loop. The announcement and its side call may come in either order."""

    def __init__(self) -> None:
        self._meetings: dict[bytes, _Meeting] = {}

    async def serve(self, ticket: bytes, context: Context) -> None:
        """Handle a side call. Its batch stays with the writer until the stream asks for it."""
        with self._attending(ticket, "side call") as meeting:
            try:
                await meeting.wanted.wait()
                meeting.data = await asyncio.shield(start_read(context))
            finally:
                meeting.ended.set()

    async def fetch(self, ticket: bytes) -> bytes:
        """The request of the side call that has this ticket."""
        with self._attending(ticket, "announcement") as meeting:
            meeting.wanted.set()
            await meeting.ended.wait()
        if meeting.data is None:
            raise UnavailableError("a side call ended without its batch; send the batch again")
        return meeting.data

    @contextlib.contextmanager
    def _attending(self, ticket: bytes, party: str) -> Iterator[_Meeting]:
        if len(ticket) != TICKET_BYTES:
            raise InvalidInputError(f"a ticket must be {TICKET_BYTES} random bytes")
        meeting = self._meetings.setdefault(ticket, _Meeting())
        if party in meeting.present:
            raise InvalidInputError(f"another {party} has this ticket; draw one for each batch")
        meeting.present.add(party)
        try:
            yield meeting
        finally:
            meeting.present.remove(party)
            if not meeting.present:
                del self._meetings[ticket]
