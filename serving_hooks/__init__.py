"""Followers of a parameter server: a live inference model, and Valkey or Redis (`ps-valkey`).

    replica = serving_hooks.follow(model, address)
    replica.wait_until_ready()

Its folders:

    follower/   the one loop from a subscription to a sink, with its status and metrics
    replica/    the sink that is a model: finding its tensors, and keeping predictions off updates
    cache/      modules that look rows up by raw id, and hold only those in use
    valkey/     the sink that is Valkey or Redis

The names in `__init__.pyi` are imported at first use, because `ps-valkey` runs without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
