"""`CollisionHistory`: the ids that an MCH module has seen since its last eviction."""

from typing import Any

import torch

from ps_core.torch_versions import private

_NUMBERS = (
    "_current_iter",
    "_last_eviction_iter",
    "_input_history_buffer_size",
    "_current_history_buffer_offset",
)


class CollisionHistory:
    """These ids decide the next eviction, and the module's own `state_dict` leaves them out."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        module = self._module
        state = {name: private(module, name) for name in _NUMBERS}
        if module._input_history_buffer_size >= 0:  # its buffers are made in its first batch
            used = slice(module._current_history_buffer_offset)
            state["ids"] = private(module, "_history_accumulator")[used]
            state["metadata"] = {
                n: t[used] for n, t in private(module, "_history_metadata").items()
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module = self._module
        for name in _NUMBERS:
            setattr(module, name, state[name])

        def padded(used: torch.Tensor) -> torch.Tensor:
            room = module._input_history_buffer_size - len(used)
            return torch.nn.functional.pad(used, (0, room)).to(module.device)

        if "ids" in state:
            module._history_accumulator = padded(state["ids"])
            for name, used in state["metadata"].items():
                module._history_metadata[name] = buffer = padded(used)
                module.register_buffer(f"_history_{name}", buffer, persistent=False)
