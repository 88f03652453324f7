"""Waiting for the streaming thread to have had its chance to send."""

import threading

from tests.support.servers import wait_until


def await_pause(stream):
    """Return once the stream has taken training for paused, and delivered what that made due."""
    loop, noticed = stream._loop, threading.Event()
    send_due = loop._send_due

    def watched(*, paused):
        send_due(paused=paused)
        if paused:
            noticed.set()

    loop._send_due = watched
    assert noticed.wait(60)
    del loop._send_due
    wait_until(lambda: not stream._writer.stats().lag_seconds)
