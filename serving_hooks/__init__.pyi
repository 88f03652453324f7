# The public names. `__init__.py` reads this list, and imports each name at its first use.

from .cache.modules import CachedEmbeddingBag as CachedEmbeddingBag
from .cache.modules import CachedEmbeddingBagCollection as CachedEmbeddingBagCollection
from .follower.stats import FollowerStats as FollowerStats
from .replica.replica import Replica as Replica
from .replica.replica import follow as follow
from .replica.sink import Update as Update
