from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps_core.errors import InvalidInputError
from trainer_hooks.stream.linear_index import LinearIndex

tables = st.lists(
    st.tuples(st.integers(0, 12), st.integers(-(2**63), 2**63 - 13)), min_size=1, max_size=6
)


def index_of(layout, cumulative=False):
    sizes, offsets = zip(*layout, strict=True)
    names = [f"t{i}" for i in range(len(layout))]
    return LinearIndex(names, offsets, [0, *accumulate(sizes)] if cumulative else sizes)


@given(tables, st.booleans(), st.data())
def test_indices_map_as_a_listing_of_all_rows_says(layout, cumulative, data):
    listing = [(f"t{t}", at + row) for t, (size, at) in enumerate(layout) for row in range(size)]
    indices = data.draw(st.lists(st.integers(-1, len(listing) - 1), max_size=40))
    found = {}
    for segment, positions, ids in index_of(layout, cumulative).split(indices):
        assert positions.tolist() == sorted(positions)
        found |= {p: (segment.name, i) for p, i in zip(positions, ids.tolist(), strict=True)}
    assert found == {p: listing[index] for p, index in enumerate(indices) if index != -1}


@given(tables, st.integers(0, 2**62), st.booleans())
def test_any_index_out_of_range_but_padding_is_an_error(layout, distance, below):
    index = index_of(layout)
    stray = -2 - distance if below else len(index) + distance
    with pytest.raises(InvalidInputError, match=f"index {stray} is out of range"):
        index.split([-1, stray])


@given(st.lists(st.tuples(*[st.integers(0, 5), st.integers(1, 3)] * 2), min_size=2, max_size=4))
def test_shards_of_one_table_are_refused_exactly_when_they_share_a_value(boxes):
    cells = [
        (top + row, left + column)
        for top, height, left, width in boxes
        for row in range(height)
        for column in range(width)
    ]
    tops, heights, lefts, widths = zip(*boxes, strict=True)

    def build():
        return LinearIndex(
            ["t"] * len(boxes), tops, heights, table_dims=widths, column_offsets=lefts
        )

    if len(set(cells)) == len(cells):
        assert len(build()) == sum(heights)
    else:
        with pytest.raises(InvalidInputError, match="overlap"):
            build()


@pytest.mark.parametrize("count", [3000, 40_000])
def test_thousands_of_tables_stay_apart(count):
    index = LinearIndex([f"t{i}" for i in range(count)], [7] * count, [2] * count)
    found = [(s.name, ids.tolist()) for s, _, ids in index.split(np.array([2 * count - 1, 257, 0]))]
    assert found == [("t0", [7]), ("t128", [8]), (f"t{count - 1}", [8])]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("ab", [0, 0], [1, 1]), {}, "list of names"),
        ((["a", "a"], [0, 5], [1, 1]), {}, "give column_offsets"),
        ((["a"], [0, 0], [1]), {}, "1 table_offsets"),
        ((["a"], [0], [0, 1, 2]), {}, "cumulative"),
        ((["a"], [0], [1, 2]), {}, "start at 0"),
        ((["a"], [0], [-1]), {}, "negative"),
        ((["a", "b"], [0, 0], [2**62, 2**62]), {}, "add up"),
        ((["a"], [2**63 - 1], [2]), {}, "pass 2"),
        ((["a"], [0], [1.5]), {}, "integers"),
        ((["a"], [0], [1]), {"table_dims": [0]}, "positive"),
        ((["a"], [0], [1]), {"column_offsets": [0]}, "need table_dims"),
        ((["a"], [5], [6]), {"table_shapes": [(10, 4)]}, "do not fit the 10"),
        ((["a"], [0], [1]), {"table_shapes": [(1, 4)], "table_dims": [8]}, "do not fit the 4"),
        ((["a"], [0], [1]), {"table_shapes": [4]}, "each \\(rows, columns\\)"),
    ],
)
def test_a_bad_layout_is_refused_with_its_cause(arguments, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LinearIndex(*arguments, **options)
