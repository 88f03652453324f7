"""Fingerprints: small values that show whether an object has changed, cheaply at every step."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from ps_core.errors import InvalidInputError
from trainer_hooks.base.generators import GENERATORS, position_of
from trainer_hooks.base.options import Stateful
from trainer_hooks.stream.state_codec import digest

# These bound what is read of each object.
_MOST_BYTES = 16 << 10
_ITEMS_AT_EACH_END = 32
_MOST_LEVELS = 8

Path = tuple[object, ...]
Fingerprints = dict[str, dict[Path, object]]
"""The leaves of each object's state, by the object's name."""


def fingerprints_of(objects: Mapping[str, Stateful]) -> Fingerprints:
    fingerprints = {}
    for name, each in objects.items():
        with suppress(Exception):  # which saving the state reports, and training must not see
            fingerprints[name] = dict(_leaves(_state_of(each), ()))
    return fingerprints


def fingerprints_of_generators() -> Fingerprints:
    states = {name: generator.state_dict() for name, generator in GENERATORS.items()}
    return {
        name: {("state",): list(_leaves(state, ())), ("position",): position_of(name, state)}
        for name, state in states.items()
    }


def changed(before: Fingerprints, after: Fingerprints) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def digests_of(objects: Mapping[str, Stateful], names: Collection[str]) -> dict[str, int]:
    """Unlike fingerprints, these cover all of an object's state, and are alike in every process."""
    digests = {}
    for name in sorted(objects.keys() & set(names)):
        with suppress(InvalidInputError):  # which saving the state reports
            digests[name] = digest(name, _state_of(objects[name]))
    return digests


def steady_views(objects: Mapping[str, Stateful]) -> dict[str, Stateful]:
    """For each object whose state differs between two readings, a view of the rest of it."""
    first, second = fingerprints_of(objects), fingerprints_of(objects)
    return {
        name: _SteadyView(
            objects[name], {at for at, leaf in first[name].items() if second[name].get(at) != leaf}
        )
        for name in changed(first, second)
    }


@dataclass(frozen=True)
class _SteadyView:
    original: Stateful
    restless: set[Path]

    def state_dict(self) -> list[object]:
        leaves = _leaves(_state_of(self.original), ())
        return [leaf for path, leaf in leaves if path not in self.restless]

    def load_state_dict(self, state: Any, /) -> None:
        raise TypeError("a view holds only part of its object's state")


def _state_of(each: Stateful) -> object:
    """A module is not asked for its `state_dict`, which for a metric may be a collective."""
    if not isinstance(each, nn.Module):
        return each.state_dict()
    updates = sum(getattr(module, "_update_count", 0) for module in each.modules())
    return updates, list(each.parameters()), list(each.buffers())


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, object]]:
    if not isinstance(value, Mapping | list | tuple | deque) or len(path) >= _MOST_LEVELS:
        yield path, _leaf(value)
        return
    yield (*path, "length"), str(len(value))  # as text, since a length is no position
    items = value.values() if isinstance(value, Mapping) else value
    # Both ends, since `random.getstate()` has its position last.
    last = items if len(value) > _ITEMS_AT_EACH_END else ()
    ends = chain(islice(items, _ITEMS_AT_EACH_END), islice(_backwards(last), _ITEMS_AT_EACH_END))
    for place, item in enumerate(ends):
        yield from _leaves(item, (*path, place))


def _backwards(items: Any) -> Iterator[Any]:
    with suppress(TypeError):  # a mapping of the user's own may not be reversible
        yield from reversed(items)


def _leaf(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout == torch.strided and value.nbytes < _MOST_BYTES:
            return value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return None if value.is_inference() else str(value._version)  # which waits for no GPU
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes < _MOST_BYTES else value.shape
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, float | np.generic):
        return repr(value)  # so that NaN equals itself
    return value if isinstance(value, int | str | bytes) else None
