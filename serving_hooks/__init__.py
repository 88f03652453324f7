"""Followers of a parameter server: a live inference model, and Valkey or Redis (`ps-valkey`).

    replica = serving_hooks.follow(model, address)
    replica.wait_until_ready()

Names are imported at first use, because `ps-valkey` runs without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving_hooks.cached import CachedEmbeddingBag, CachedEmbeddingBagCollection
    from serving_hooks.replica import Replica, follow
    from serving_hooks.standing import FollowerStats

__all__ = [
    "CachedEmbeddingBag",
    "CachedEmbeddingBagCollection",
    "FollowerStats",
    "Replica",
    "follow",
]

_HOMES = dict(zip(__all__, ("cached", "cached", "standing", "replica", "replica"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
