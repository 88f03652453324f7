"""Where authors of custom tables import the extension point. `base/part.py` has the contract."""

from trainer_hooks.base.part import Binding, CachedPart, DynamicPart, Part, Shard, Streamable

__all__ = ["Binding", "CachedPart", "DynamicPart", "Part", "Shard", "Streamable"]
