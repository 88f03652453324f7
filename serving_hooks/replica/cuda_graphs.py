"""Keeps updates apart from the capture and the replay of CUDA graphs.

A replay calls no method of the model, so no guard sees it. And an update synchronizes the device,
which is illegal while any stream captures. Torch has a hook for neither, so three methods of
`torch.cuda.CUDAGraph` are wrapped for as long as any replica is open.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from serving_hooks.replica.entrance import Entrance

_lock = threading.Lock()
_originals: dict[str, Callable[..., Any]] = {}
_bystanders: dict[Entrance, WeakSet[object]] = {}
"""For each open replica, the graphs that were seen to be captured without a call of its model."""
_captures: WeakKeyDictionary[object, ExitStack] = WeakKeyDictionary()


def guard_graphs(entrance: Entrance) -> Callable[[], None]:
    """Keep this replica's updates apart from graphs, until the returned function is called."""
    with _lock:
        if not _bystanders:
            for name, around in _WRAPPERS.items():
                _originals[name] = getattr(torch.cuda.CUDAGraph, name)
                setattr(torch.cuda.CUDAGraph, name, _wrapped(_originals[name], around))
        _bystanders[entrance] = WeakSet()
    return partial(_release, entrance)


def _release(entrance: Entrance) -> None:
    with _lock:
        del _bystanders[entrance]
        while _originals and not _bystanders:
            setattr(torch.cuda.CUDAGraph, *_originals.popitem())


def _wrapped(method: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(graph: object, *args: Any, **kwargs: Any) -> Any:
        return around(graph, partial(method, graph, *args, **kwargs))

    return call


def _begin_capture(graph: object, begin: Callable[[], None]) -> None:
    def classify(entrance: Entrance, bystanders: WeakSet[object], entries: int | None) -> None:
        if entrance.entries == entries:
            bystanders.add(graph)

    with ExitStack() as held:
        for entrance, bystanders in list(_bystanders.items()):
            bystanders.discard(graph)
            held.callback(
                classify, entrance, bystanders, None if entrance.held else entrance.entries
            )
            held.enter_context(entrance.between_updates())
        begin()
        _captures[graph] = held.pop_all()


def _end_capture(graph: object, end: Callable[[], None]) -> None:
    with _captures.pop(graph, ExitStack()):
        end()


def _replay(graph: object, replay: Callable[[], None]) -> None:
    """Another model's graph must not wait while this one takes its first snapshot."""
    with ExitStack() as held:
        for entrance, bystanders in list(_bystanders.items()):
            held.enter_context(entrance.between_updates() if graph in bystanders else entrance)
        replay()


_WRAPPERS = {"capture_begin": _begin_capture, "capture_end": _end_capture, "replay": _replay}
