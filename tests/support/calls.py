"""Counting what the clients of this process send."""

from ps_client.connection import Endpoint
from ps_client.lookup.transport import StreamPool


def record_calls(monkeypatch):
    """A list that gets the method of each blocking call, and of each lookup on a stream."""
    made, attempt, take = [], Endpoint.attempt, StreamPool.take

    def taking(*arguments):
        if stream := take(*arguments):
            made.append("LookupStream")
        return stream

    monkeypatch.setattr(Endpoint, "attempt", lambda *a: made.append(a[1]) or attempt(*a))
    monkeypatch.setattr(StreamPool, "take", taking)
    return made
