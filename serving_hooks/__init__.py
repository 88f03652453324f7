"""Followers of a parameter server: a live inference model, and Valkey or Redis (`ps-valkey`).

    replica = serving_hooks.follow(model, address)
    replica.wait_until_ready()

Its folders:

    follower/   the one loop from a subscription to a sink, with its status and metrics
    replica/    the sink that is a model: finding its tensors, and keeping predictions off updates
    cache/      modules that look rows up by raw id, and hold only those in use
    valkey/     the sink that is Valkey or Redis

Names are imported at first use, because `ps-valkey` runs without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving_hooks.cache.modules import CachedEmbeddingBag, CachedEmbeddingBagCollection
    from serving_hooks.follower.stats import FollowerStats
    from serving_hooks.replica.replica import Replica, follow
    from serving_hooks.replica.sink import Update

__all__ = [
    "CachedEmbeddingBag",
    "CachedEmbeddingBagCollection",
    "FollowerStats",
    "Replica",
    "Update",
    "follow",
]

_HOMES = {
    "CachedEmbeddingBag": "cache.modules",
    "CachedEmbeddingBagCollection": "cache.modules",
    "FollowerStats": "follower.stats",
    "Replica": "replica.replica",
    "Update": "replica.sink",
    "follow": "replica.replica",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
