"""`Expectations`: tags a snapshot with what its run learnt only after taking it.

The tag holds digests of objects as one rank found them at its next backward pass, or as its next
loop began. `SaveCheck` and `BetweenLoops` say when, and have a resumed run compare them.
"""

import json
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from itertools import islice
from typing import Any

from ps_client import SnapshotInfo
from ps_core.errors import PSError
from ps_core.limits import NOTE_BYTES

_log = logging.getLogger(__name__)

_TAG = "resume_expects"


def was_followed_by_work(snapshot: SnapshotInfo) -> bool:
    """Whether the snapshot's run did more after it, and before its next step."""
    return _TAG in snapshot.tags


class Expectations:
    """It belongs to the training thread, which it never keeps waiting for the network."""

    def __init__(self, rank: int, tag: Callable[[str, Mapping[str, Any]], object]) -> None:
        self._rank, self._tag = rank, tag
        self._thread: threading.Thread | None = None

    def record(self, snapshot: "str | Future[SnapshotInfo]", digests: Mapping[str, int]) -> None:
        """`snapshot` is a name, or a snapshot that may be in progress."""
        texts = (
            json.dumps([self._rank, dict(islice(digests.items(), count))])
            for count in range(len(digests), -1, -1)
        )
        text = next(each for each in texts if len(json.dumps(each)) <= NOTE_BYTES)
        self._thread = threading.Thread(
            target=self._send, args=(snapshot, text, self._thread), name="ps-tag", daemon=True
        )
        self._thread.start()

    def expected_by(self, snapshot: SnapshotInfo | None) -> dict[str, int]:
        """The digests that this rank must find, having resumed from that snapshot."""
        if snapshot is None or _TAG not in snapshot.tags:
            return {}
        rank, digests = json.loads(str(snapshot.tags[_TAG]))
        return dict(digests) if rank == self._rank else {}

    def join(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)

    def _send(
        self, snapshot: "str | Future[SnapshotInfo]", text: str, earlier: threading.Thread | None
    ) -> None:
        if earlier:  # which may be tagging the same snapshot
            earlier.join()
        if not isinstance(snapshot, str):
            if snapshot.exception():
                return
            snapshot = snapshot.result().name
        try:
            self._tag(snapshot, {_TAG: text})
        except PSError as error:
            _log.error(
                "snapshot %r may have been taken in mid-step, and could not be marked so that "
                "resume() checks it: %s. Write the loop as `for step in stream.steps(total):`",
                snapshot,
                error,
            )
