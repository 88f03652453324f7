"""The random generators that a program shares, each with `state_dict` and `load_state_dict`."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer_hooks.base.options import Stateful

TORCH = "torch's random generator"
_PYTHON = "Python's random generator"
WORDS = 624
"""Each generator is a Mersenne Twister, which makes this many words at a time."""


@dataclass(frozen=True)
class Accessors:
    """Makes two functions a `Stateful`."""

    get: Callable[[], Any]
    put: Callable[[Any], object]

    def state_dict(self) -> Any:
        return self.get()

    def load_state_dict(self, state: Any, /) -> None:
        self.put(state)


def _of_torch() -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


def _set_torch(states: list[torch.Tensor]) -> None:
    on_host, *on_gpu = states
    torch.set_rng_state(on_host)
    if on_gpu and torch.cuda.is_available():
        torch.cuda.set_rng_state(on_gpu[0])


def _of_python() -> tuple[Any, ...]:
    version, words, spare_gaussian = random.getstate()
    return version, np.array(words, np.uint32), spare_gaussian


def _set_python(state: tuple[Any, ...]) -> None:
    version, words, spare_gaussian = state
    random.setstate((version, tuple(words.tolist()), spare_gaussian))


GENERATORS: Mapping[str, Stateful] = {
    TORCH: Accessors(_of_torch, _set_torch),
    _PYTHON: Accessors(_of_python, _set_python),
    "NumPy's random generator": Accessors(
        lambda: np.random.get_state(legacy=False),
        np.random.set_state,
    ),
}


def get_generators() -> dict[str, Any]:
    return {name: generator.state_dict() for name, generator in GENERATORS.items()}


def position_of(name: str, state: Any) -> int:
    """How many of its current `WORDS` a generator in this state has used."""
    if name == TORCH:  # the CPU's state begins with a seed, two int32 and this position
        return int(state[0][16:24].view(torch.int64))
    return int(state[1][-1] if name == _PYTHON else state["state"].get("pos", 0))


def set_generators(states: Mapping[str, Any]) -> None:
    """Load those of the generators that `states` names."""
    for name in GENERATORS.keys() & states.keys():
        GENERATORS[name].load_state_dict(states[name])
