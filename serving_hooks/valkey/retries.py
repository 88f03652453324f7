"""`Retrier`: repeats a `Keyspace`'s calls until Valkey takes them, and keeps it connected."""

import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ps_core.backoff import backoff
from serving_hooks.follower.sink import StoppedError
from serving_hooks.follower.status import Status
from serving_hooks.valkey.connection import TIMEOUT_SECONDS, VALKEY_ERRORS, raise_if_lasting
from serving_hooks.valkey.keyspace import Keyspace

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Retrier:
    def __init__(self, keyspace: Keyspace, connect: Callable[[], Any], status: Status) -> None:
        self._keyspace, self._connect, self._status = keyspace, connect, status

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Repeat the call until Valkey takes it. The server keeps our place in its log."""
        for attempt, pause in enumerate(backoff(first=0.1)):
            # A cluster's pipeline repeats each unanswered command by itself, for as long as hours.
            overdue = threading.Timer(
                TIMEOUT_SECONDS, self._status.count_error, ["Valkey does not answer; waiting"]
            )
            overdue.daemon = True
            overdue.start()
            try:
                # Alternate, since the old client knows nodes that the URLs do not name,
                # and a new client finds a cluster whose addresses have all changed.
                if self._keyspace.valkey is None or attempt % 2:
                    fresh = self._connect()
                    self.disconnect()
                    self._keyspace.valkey = fresh
                return call()
            except VALKEY_ERRORS as error:
                raise_if_lasting(error)
                self._status.count_error(f"Valkey: {str(error)[:300]}; trying again")
            finally:
                overdue.cancel()
            if self._status.stopping.wait(pause):
                break
        _log.warning("stopped while Valkey was away; the next start resumes")
        raise StoppedError

    def disconnect(self) -> None:
        old, self._keyspace.valkey = self._keyspace.valkey, None
        if old is not None:
            old.close()
