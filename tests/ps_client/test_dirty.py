import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ps_client.dirty import DirtyIds


@given(st.lists(st.lists(st.integers(-30, 30), max_size=20)), st.none() | st.integers(0, 80))
def test_it_keeps_every_id_or_owns_up_and_stays_in_its_bound(calls, limit):
    dirty, expected = DirtyIds(limit), set()
    for ids in calls:
        dirty.add(np.array(ids, np.int64))
        expected.update(ids)
        if dirty.take_overflow():
            assert len(expected) > limit // 2
            expected.clear()
        assert len(expected) <= dirty.count <= (limit or dirty.count)
    assert dirty.take().tolist() == sorted(expected) and not dirty.count
