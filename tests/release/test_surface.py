import numpy as np

from ps_client import Placement, RowBatch
from ps_core.digest import row_hashes
from tests.release.surface import pinned, surface


def test_nothing_that_was_released_has_gone_or_changed():
    assert sorted(pinned() - surface()) == []


def test_all_that_is_public_is_pinned():
    assert sorted(surface() - pinned()) == [], "run python -m tests.release.surface"


def test_ids_stay_in_their_buckets():
    # SplitMix64's first output from seed 0 is 0xE220A8397B1DCDAF.
    assert Placement().bucket_of([0x9E3779B97F4A7C15 - 2**64]) == 0xE220A8397B1DCDAF >> 50


def test_rows_keep_their_hashes():
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    row, golden = np.float32([[1, 2, 3]]), 0x9E3779B97F4A7C15
    words = [int.from_bytes(row.tobytes()[at : at + 8], "little") for at in (0, 8)]
    expected = mix(mix(-5 + golden) + sum(mix(w + n * golden) for n, w in enumerate(words, 1)))
    assert row_hashes(RowBatch(np.array([-5]), row, np.array([0]))).tolist() == [expected]
