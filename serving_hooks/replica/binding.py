"""`Binding`: which tensors of a model the replica writes, and whether the model still reads them.

A cast, a move or an assignment gives the model other tensors, and torch has no hook for most of
those, or for a write in place. So the binding remembers where each tensor was and its version
counter, and looks again whenever it is asked. That takes a fraction of a microsecond for each
module and tensor.
"""

import operator
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

from ps_core.errors import InvalidInputError, PSError
from ps_core.module_names import plain_key, table_name, walk
from serving_hooks.cache.table import CachedTable
from serving_hooks.follower.destination import Destination
from serving_hooks.follower.status import Status
from serving_hooks.replica import torchrec_internals
from serving_hooks.replica.discovery import find_destinations, find_readers, is_excluded
from serving_hooks.replica.gate import Gate
from serving_hooks.replica.guards import LoadWatch, guard, is_guarded_by
from serving_hooks.replica.traces import Traces

_holders_of = operator.attrgetter("_parameters", "_buffers", "__dict__")
"""Where a torch module keeps tensors. A TBE has its tables in plain attributes."""
_version_of = operator.attrgetter("_version")


class Binding:
    """Any thread may ask for `change`. Only the follower's thread calls `renew`."""

    _change: str | None
    _places: "_Places"
    _versions: "_Versions"

    def __init__(self, model: nn.Module, exclude: Sequence[str]) -> None:
        self._model, self._exclude = model, exclude
        self._lock = threading.Lock()
        self._guards = ExitStack()
        self._bind(find_destinations(model, exclude))
        self.caches = _caches(self.destinations)

    def attach(self, gate: Gate, status: Status) -> None:
        """Keep calls of the model apart from updates, until `close`."""
        self._gate, self._status = gate, status
        readers = [each for each in find_readers(self._model) if not is_guarded_by(gate, *each)]
        self._guards.callback(guard(gate, readers))
        unwatched = {id(owner) for owner, _ in readers}
        for prefix, module in walk(self._model):
            if id(module) in unwatched:
                unwatched.remove(id(module))
                watch = LoadWatch(module, partial(self._note_load, module, prefix))
                self._guards.callback(watch.remove)
        for destination in self.destinations:
            destination.status = status

    def change(self) -> str | None:
        """What has happened to the model's tensors since they were bound, if anything."""
        places = self._places
        if self._change is None and not (places.are_as_they_were() or places.hold_fakes()):
            with self._lock:
                self._compare()
        if self._change is None and self._versions.have_moved():
            with self._lock:  # `renew` may have replaced the versions meanwhile
                if write := self._versions.describe_write():
                    self._change = write
        return self._change

    def renew(self) -> None:
        """Bind the tensors that the model has now. They hold nothing that can be trusted."""
        with self._lock:
            found = find_destinations(self._model, self._exclude)
            if _caches(found) != self.caches:
                raise InvalidInputError(
                    "a CachedEmbeddingBag was added or replaced after follow(); close the replica, "
                    "and follow the model again"
                )
            self._bind(found)
            self.attach(self._gate, self._status)

    def close(self) -> None:
        self._guards.close()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _bind(self, destinations: list[Destination]) -> None:
        self.destinations = destinations
        self.traces = Traces(self._model, self._exclude)
        self.gpus = {t.device for each in destinations for t in each.tensors if t.is_cuda}
        self._layouts = _layouts(destinations)
        self._versions = _Versions(self._model, destinations)
        self._change = None
        self._compare()

    def _compare(self) -> None:
        """A module may have been wrapped, as by `torch.compile`, and have the same tensors."""
        # Noted first, so that a change during the comparison shows at the next look.
        places = _Places(self._model, self.destinations)
        try:
            differing = self._layouts ^ _layouts(find_destinations(self._model, self._exclude))
        except PSError as error:
            self._change = str(error)
        else:
            if differing:
                self._change = f"{min(name for name, _ in differing)!r} was cast, moved or replaced"
        self._places = places

    def _note_load(self, module: nn.Module, prefix: str, keys: Iterable[str]) -> None:
        for key in keys:
            if not is_excluded(name := table_name(prefix + plain_key(module, key)), self._exclude):
                self._change = f"{name!r} was overwritten by load_state_dict"
                return


class _Places:
    """Where the model keeps its modules and its followed tensors, and where their memory is."""

    def __init__(self, model: nn.Module, destinations: list[Destination]) -> None:
        self._tensors = [tensor for each in destinations for tensor in each.tensors]
        followed = set(map(_storage, self._tensors))
        places: list[tuple[Any, ...]] = []  # a dict, a key in it, and the value there
        for _, visible in walk(model):
            for module in (visible, *torchrec_internals.hidden_modules(visible)):
                places += [(module._modules, *item) for item in list(module._modules.items())]
                for holder in _holders_of(module):
                    for key, value in list(holder.items()):
                        if _is_plain(value) and _storage(value) in followed:
                            places.append((holder, key, value))
                            self._tensors.append(value)
        self._holders, self._keys, self._values = ([each[n] for each in places] for n in range(3))
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def are_as_they_were(self) -> bool:
        try:
            now = map(operator.getitem, self._holders, self._keys)
            in_place = all(map(operator.is_, now, self._values))
        except KeyError:
            return False
        return in_place and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses

    def hold_fakes(self) -> bool:
        """True while `torch.export` traces the model. It puts the real tensors back afterwards."""
        places = zip(self._holders, self._keys, strict=True)
        return any(is_fake(holder[key]) for holder, key in places if key in holder)


class _Versions:
    """Torch's counts of the writes in place to the followed tensors, not counting the replica's.

    Torch counts no write through `.data` or NumPy, and none to a tensor made in inference mode.
    """

    def __init__(self, model: nn.Module, destinations: list[Destination]) -> None:
        # With `max_norm`, each lookup rescales its rows in place, as it does in the trainer.
        rescaled = {
            _storage(weight)
            for _, module in walk(model)
            if getattr(module, "max_norm", None)
            and _is_plain(weight := getattr(module, "weight", 0))
        }
        watched = [
            (each.name, tensor)
            for each in destinations
            for tensor in each.tensors
            if not tensor.is_inference() and _storage(tensor) not in rescaled
        ]
        self._names = [name for name, _ in watched]
        self._tensors = [tensor for _, tensor in watched]
        self._counts = list(map(_version_of, self._tensors))

    def have_moved(self) -> bool:
        return list(map(_version_of, self._tensors)) != self._counts

    def describe_write(self) -> str | None:
        """The tables of a TBE share one counter, so this may name a neighbour of the table."""
        for name, tensor, count in zip(self._names, self._tensors, self._counts, strict=True):
            if _version_of(tensor) != count:
                return f"{name!r} was written in place"
        return None


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _layouts(destinations: list[Destination]) -> set[tuple[str, object]]:
    """A destination keeps its tensors alive, so no other tensor can come to have their address."""
    return {
        (each.name, (id(each) if isinstance(each, CachedTable) else None, *_layout(each)))
        for each in destinations
    }


def _layout(destination: Destination) -> list[object]:
    return [(t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in destination.tensors]


def _caches(destinations: list[Destination]) -> list[CachedTable]:
    return [each for each in destinations if isinstance(each, CachedTable)]
