import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ps_client import RowBatch
from ps_client.merge import merge

_LAYER = st.dictionaries(st.integers(-8, 8) | st.sampled_from([-(2**63), 2**63 - 1]), st.booleans())


@given(st.lists(st.tuples(_LAYER, st.integers(1, 5)), max_size=4))
def test_merged_layers_equal_dictionaries_updated_in_turn(stack):
    def stream(number, layer, size):
        for start in range(0, len(layer), size):
            ids = np.array(sorted(layer)[start : start + size])
            kept = np.array([layer[id_] for id_ in ids])
            steps = np.full(kept.sum(), number)
            yield RowBatch(ids[kept], steps[:, None], steps, deleted=ids[~kept])

    wanted, got = {}, []
    for number, (layer, _) in enumerate(stack):
        wanted |= {id_: number if kept else None for id_, kept in layer.items()}
    for batch in merge(stream(number, *each) for number, each in enumerate(stack)):
        assert all((ids[1:] > ids[:-1]).all() for ids in (batch.ids, batch.deleted))
        rows = zip(batch.ids.tolist(), batch.rows[:, 0].tolist(), strict=True)
        got += sorted([*rows, *((id_, None) for id_ in batch.deleted.tolist())])
    assert got == sorted(wanted.items())
