"""Leaves a forked child, as of gunicorn's `--preload`, with a model in no half-done update.

The child has no follower's thread and cannot start one, since gRPC does not survive a fork.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

_Watched = tuple[Callable[[], AbstractContextManager[object]], Callable[[], None]]

_watched: list[_Watched] = []
_forking = threading.local()


def watch_forks(
    at_rest: Callable[[], AbstractContextManager[object]], in_child: Callable[[], None]
) -> Callable[[], None]:
    """Fork only inside `at_rest()`, until the returned function is called."""
    _watched.append((at_rest, in_child))
    return partial(_watched.remove, (at_rest, in_child))


def _before() -> None:
    _forking.watched, _forking.held = list(_watched), ExitStack()
    for at_rest, _ in _forking.watched:
        _forking.held.enter_context(at_rest())


def _in_child() -> None:
    _watched.clear()
    for _, in_child in _forking.watched:
        in_child()
    _release()


def _release() -> None:
    _forking.watched = []
    _forking.held.close()


os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
