"""What a model's `state_dict` holds beyond the tensors that are streamed as tables."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ps_core.errors import ConflictError
from ps_core.module_names import walk
from trainer_hooks.base.modules import is_a, saved_buffers
from trainer_hooks.base.part import Streamable
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture.dtensor import is_dtensor
from trainer_hooks.capture.tbe import is_tbe
from trainer_hooks.stream.state_codec import digest

_SMALL_BUFFER_BYTES = 1 << 20
_LIBRARIES = ("torch.", "torchrec.", "fbgemm_gpu.", "trainer_hooks.")


def _has_own_tables(module: nn.Module) -> bool:
    return isinstance(module, Streamable) or is_tbe(module) or is_a(module, "ShardedModule")


class ExtraState:
    """What `get_extra_state` gives, and the entries that a module's own methods or hooks add."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(walk(model, stop_at=lambda module: isinstance(module, Streamable)))
        self._declared = {
            prefix + "_extra_state": module
            for prefix, module in modules
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self._customized = {
            prefix + "*": module
            for prefix, module in modules
            if not _has_own_tables(module) and _adds_entries(module)
        }

    def state_dict(self) -> dict[str, Any]:
        state = {key: module.get_extra_state() for key, module in self._declared.items()}
        return state | {key: _added(module) for key, module in self._customized.items()}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for key, module in self._customized.items():
            if state.get(key):
                # Load the module's own tensors, since its `state_dict` may give rounded copies.
                own = _tensors_of(module)
                now = {name: own.get(name, value) for name, value in module.state_dict().items()}
                module.load_state_dict(now | state[key])
        for key, module in self._declared.items():
            if key in state:
                module.set_extra_state(state[key])


def _adds_entries(module: nn.Module) -> bool:
    kind = type(module)
    functions = kind.state_dict, kind._save_to_state_dict, *module._state_dict_hooks.values()
    origins = (getattr(getattr(each, "func", each), "__module__", "") for each in functions)
    return not all(origin.startswith(_LIBRARIES) for origin in origins)


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _added(module: nn.Module) -> dict[str, Any]:
    tensors = _tensors_of(module)
    places = {t.data_ptr() for t in tensors.values() if type(t) in (torch.Tensor, nn.Parameter)}

    def is_streamed(key: str, value: Any) -> bool:
        renamed = type(value) in (torch.Tensor, nn.Parameter) and value.data_ptr() in places
        sharded = is_dtensor(value) or is_a(value, "ShardedTensor")
        return key in tensors or renamed or sharded or key.endswith("_extra_state")

    return {key: value for key, value in module.state_dict().items() if not is_streamed(key, value)}


class Buffers:
    """This rank's own values of the buffers that every rank has. The tables hold the first rank's.

    A large buffer that began equal to the first rank's is saved as a digest while it is unchanged.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._getters, self._ranks = dict(_buffers_of(model)), ranks
        self._large = [
            key for key, get in self._getters.items() if get().nbytes > _SMALL_BUFFER_BYTES
        ]
        self._constant: dict[str, int] = {}

    def note_constants(self) -> None:
        """A collective, which finds the large buffers that equal the first rank's."""
        large = self._large if self._ranks.size > 1 else []
        mine = {key: digest(key, self._getters[key]()) for key in large}
        first = self._ranks.gather(None if self._ranks.rank else mine)[0]
        self._constant = {key: mine[key] for key in mine if mine[key] == first.get(key)}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {key: get() for key, get in self._getters.items()}
        if not self._ranks.rank:
            return {key: state[key] for key in state if key not in self._large}
        for key, initial in list(self._constant.items()):
            if digest(key, state[key]) == initial:
                state[key] = initial
            else:
                del self._constant[key]
        return state

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for key in state.keys() & self._getters.keys():
            buffer = self._getters[key]()
            if isinstance(state[key], torch.Tensor):
                buffer.data.copy_(state[key])  # unseen by autograd, which may have saved the buffer
            elif digest(key, buffer) != state[key]:
                raise ConflictError(
                    f"buffer {key!r} changed on the first rank alone, so this rank's value was not "
                    "saved; give it as a `stateful` object"
                )


def _buffers_of(model: nn.Module) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    for prefix, module in walk(model, stop_at=_has_own_tables):
        for name, buffer in () if _has_own_tables(module) else saved_buffers(module).items():
            if type(buffer) is torch.Tensor:
                yield prefix + name, partial(getattr, module, name)
