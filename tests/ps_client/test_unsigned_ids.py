import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps_client import errors
from ps_core.arrays import as_ids
from tests.support.inspecting import Inspector, fill, stored

TOP = 2**63


@given(st.lists(st.integers(-TOP, 2 * TOP - 1)))
def test_any_mix_of_signed_and_unsigned_ids_keeps_every_bit(ids):
    signed = [each - 2 * TOP if each >= TOP else each for each in ids]
    scalars = [np.int64(each) if each < 0 else np.uint64(each) for each in ids]
    unsigned = [each % (2 * TOP) for each in ids]
    arrays = (np.array(ids, object), np.array(unsigned, "<u8"), np.array(unsigned, ">u8"))
    for form in (ids, tuple(ids), scalars, *arrays):
        np.testing.assert_array_equal(as_ids(form), np.array(signed, np.int64), strict=True)


@pytest.mark.parametrize(
    "ids", [[2 * TOP], [-TOP - 1], [10**5000], [1.0], [TOP, -1, 0.5], [None], ["7"], [True]]
)
def test_what_is_no_64_bit_integer_is_refused(ids):
    with pytest.raises(errors.InvalidInputError, match="must be integers"):
        as_ids(ids)


def test_unsigned_ids_are_written_read_and_deleted_by_their_bits(any_client):
    any_client.create_table("t", 1, raw_ids=True)
    with any_client.writer() as writer:
        ids = [TOP + 1, -2, 3]
        writer.put("t", ids, [[1], [2], [3]], raw_ids=np.array([2 * TOP - 1, 8, 9], np.uint64))
        writer.delete("t", [2 * TOP - 2])
        for steps in ([TOP], np.array([TOP], np.uint64), [-1]):
            with pytest.raises(errors.InvalidInputError, match=r"steps .* 0 to 2\^63-1"):
                writer.put("t", [4], [[4]], steps)
    assert stored(any_client, "t").ids.tolist() == [1 - TOP, 3]
    assert any_client.get("t", [TOP + 1, 1 - TOP, TOP + 2]).rows.tolist() == [[1], [1], [0]]
    assert any_client.get("t", [2 * TOP - 1], by_raw_id=True).rows.tolist() == [[1]]
    assert Inspector(any_client).json("get", "t", TOP + 1, -2)[0]["values"] == [1]


def test_a_range_of_unsigned_ids_is_read_unless_it_falls_in_two(client):
    fill(client, "t", [1 - TOP, 2 - TOP, -1, 3])
    inspect = Inspector(client)
    (batch,) = client.scan("t", first=TOP + 2, last=2 * TOP - 1)
    assert batch.ids.tolist() == [2 - TOP, -1]
    assert client.count("t", last=TOP + 2) == 2
    assert [row["id"] for row in inspect.json("scan", "t", "--first", 2 * TOP - 1)] == [-1, 3]
    with pytest.raises(errors.InvalidInputError, match="not one range"):
        client.count("t", first=0, last=2 * TOP - 1)
    assert "not one range" in inspect.error("scan", "t", "--first", 0, "--last", TOP)
