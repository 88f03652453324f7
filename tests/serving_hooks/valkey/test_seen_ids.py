"""The ids that a full copy has brought."""

import numpy as np
import pytest

from serving_hooks.valkey.seen_ids import SeenIds


@pytest.mark.parametrize("count", [0, 100, 100_000])
def test_seen_ids_are_found_in_memory_and_on_disk(count):
    ids = np.random.default_rng(0).integers(-(2**62), 2**62, count) * 2
    seen = SeenIds()
    for part in np.array_split(ids, 7):
        seen.add(part)
    assert seen.holds(ids).all()
    assert not seen.holds(np.append(ids + 1, 2**63 - 1)).any()
    seen.close()
