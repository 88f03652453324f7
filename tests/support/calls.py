"""Watching and bending lookups: what clients send, and the limits of a server."""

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


def launcher_with(statement):
    """For `ServerProcess`. The statement may change constants of `guard` and `lookup_stream`."""
    imports = "import runpy; from ps_server.rpc import guard, lookup_stream"
    return "-c", f"{imports}; {statement}; runpy.run_module('ps_server', run_name='__main__')"
