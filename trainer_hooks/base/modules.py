"""Questions about torch modules and other objects that several folders ask."""

import torch
from torch import nn


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by the names of the classes, since importing their library takes seconds."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def is_embedding(module: object) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own buffers that its `state_dict` holds."""
    unsaved, buffers = module._non_persistent_buffers_set, module._buffers
    return {name: t for name, t in buffers.items() if t is not None and name not in unsaved}


def saved_names(module: nn.Module) -> frozenset[str]:
    """The names of the module's own parameters and buffers that its `state_dict` holds."""
    unsaved, tensors = module._non_persistent_buffers_set, {**module._parameters, **module._buffers}
    return frozenset(name for name, t in tensors.items() if t is not None and name not in unsaved)
