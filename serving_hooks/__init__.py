"""Followers of a parameter server: a live inference model, and Valkey or Redis (`ps-valkey`).

    replica = serving_hooks.follow(model, address)
    replica.wait_until_ready()

Names are imported at first use, because `ps-valkey` runs without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving_hooks.cache.modules import CachedEmbeddingBag, CachedEmbeddingBagCollection
    from serving_hooks.follower.status import FollowerStats
    from serving_hooks.replica.replica import Replica, follow

__all__ = [
    "CachedEmbeddingBag",
    "CachedEmbeddingBagCollection",
    "FollowerStats",
    "Replica",
    "follow",
]

_HOMES = {
    "CachedEmbeddingBag": "cache.modules",
    "CachedEmbeddingBagCollection": "cache.modules",
    "FollowerStats": "follower.status",
    "Replica": "replica.replica",
    "follow": "replica.replica",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
