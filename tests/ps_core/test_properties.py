import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps_core import framing, keys, wire
from ps_core.arrays import DTYPES, MAX_ID, MIN_ID
from ps_core.batch import RowBatch
from ps_core.digest import row_hashes
from ps_core.errors import InvalidInputError
from ps_core.id_map import ABSENT, IdMap
from ps_core.placement import BUCKETS, Placement
from ps_core.schema import StateField, TableSchema
from ps_core.units import parse_size
from ps_core.v1 import data_pb2, service_pb2

any_id = st.integers(MIN_ID, MAX_ID)
any_ids = st.lists(any_id, max_size=20).map(lambda ids: np.array(ids, np.int64))
few_ids = st.lists(st.integers(-20, 20), max_size=30).map(lambda ids: np.array(ids, np.int64))


@st.composite
def batches(draw):
    ids, dtype, width = draw(any_ids), draw(st.sampled_from(DTYPES)), draw(st.integers(1, 5))

    def array(dtype, *shape):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)

    state = {"a": array("f4", len(ids)), "b": array("f2", len(ids), width)}
    return RowBatch(
        ids,
        array(dtype, len(ids), width),
        array("i8", len(ids)),
        draw(st.sampled_from([{}, state])),
        array("i8", len(ids)) if len(ids) and draw(st.booleans()) else None,
        draw(any_ids),
        draw(st.integers(0, 9)),
    )


def bits(batch):
    arrays = [
        batch.ids,
        batch.rows,
        batch.steps,
        batch.deleted,
        batch.raw_ids,
        *batch.state.values(),
    ]
    return batch.column, [a is None or (a.dtype, a.shape, a.tobytes()) for a in arrays]


@given(batches())
def test_the_codec_keeps_every_bit(batch):
    message = data_pb2.Rows()
    wire.encode_rows(batch, message)
    assert bits(wire.decode_rows(data_pb2.Rows.FromString(message.SerializeToString()))) == bits(
        batch
    )


@given(batches(), st.integers(0, 20_000))
def test_framing_by_hand_gives_the_message_that_protobuf_would(batch, padding):
    expected = service_pb2.Change(table="t", withheld=bytes(padding))
    parts = framing.with_rows(expected, batch)
    wire.encode_rows(batch, expected.rows)
    framed = b"".join(framing.field(service_pb2.Batch.CHANGES_FIELD_NUMBER, parts))
    assert service_pb2.Batch.FromString(framed) == service_pb2.Batch(changes=[expected])


@given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from(DTYPES))
def test_a_tensor_of_any_rank_becomes_rows_and_back(shape, dtype):
    tensor = np.arange(int(np.prod(shape))).astype(dtype).reshape(shape)
    schema = TableSchema.for_tensor("b", shape, dtype, kind="buffer", state=[StateField("s")])
    assert wire.decode_schema(wire.encode_schema(schema)) == schema
    rows = schema.to_rows(tensor)
    assert len(rows) == schema.num_rows and np.array_equal(schema.to_tensor(rows), tensor)


@given(st.lists(st.tuples(few_ids, few_ids), min_size=1, max_size=5), st.integers(1, 40))
def test_coalescing_and_splitting_keep_the_net_effect(changes, size):
    def effect(batches):
        net = {}
        for batch in batches:
            net |= dict(zip(batch.ids.tolist(), batch.rows[:, 0].tolist(), strict=True))
            net |= dict.fromkeys(batch.deleted.tolist())
        return net

    given_batches = [
        RowBatch(ids, np.arange(len(ids))[:, None] + 100 * number, ids * 0, deleted=deleted)
        for number, (ids, deleted) in enumerate(changes)
    ]
    merged = RowBatch.coalesce(given_batches)
    assert effect([merged]) == effect(given_batches)
    assert len(merged) + len(merged.deleted) == len(effect(given_batches))
    assert effect(p for batch in given_batches for p in batch.pieces(size)) == effect(given_batches)


@given(st.lists(st.tuples(st.booleans(), few_ids | any_ids), max_size=12))
def test_an_id_map_behaves_like_a_dictionary(operations):
    id_map, expected = IdMap(), {}
    for number, (is_put, ids) in enumerate(operations):
        if is_put:
            id_map.put(ids, np.full(len(ids), number))
            expected |= dict.fromkeys(ids.tolist(), number)
        else:
            id_map.remove(ids)
            expected = {i: value for i, value in expected.items() if i not in ids.tolist()}
        asked = [*expected, *range(-20, 21)]
        assert id_map.get(np.array(asked)).tolist() == [expected.get(i, ABSENT) for i in asked]
    assert dict(zip(*id_map.items(), strict=True)) == expected and len(id_map) == len(expected)


@given(any_ids)
def test_keys_sort_as_ids_do(ids):
    assert keys.ids_of(sorted(keys.row_keys(7, ids))).tolist() == sorted(ids.tolist())
    assert keys.row_keys(7, ids) == [keys.row_key(7, i) for i in ids.tolist()]


@given(batches().filter(len), st.data())
def test_one_flipped_bit_changes_just_its_rows_hash(batch, data):
    octets = batch.rows.copy().view(np.uint8)
    row = data.draw(st.integers(0, len(batch) - 1))
    octets[row, data.draw(st.integers(0, octets.shape[1] - 1))] ^= 1 << data.draw(st.integers(0, 7))
    other = RowBatch(
        batch.ids, octets.view(batch.rows.dtype), batch.steps, batch.state, batch.raw_ids
    )
    assert np.flatnonzero(row_hashes(batch) != row_hashes(other)).tolist() == [row]


@given(st.lists(st.integers(1, 100), min_size=1, max_size=20), any_ids)
def test_each_id_has_one_shard_and_shards_get_their_share(capacities, ids):
    placement = Placement.by_capacity(capacities)
    shares = np.array(capacities) / sum(capacities) * BUCKETS
    assert np.abs(placement.buckets - shares).max() <= 1
    parts = [np.arange(len(ids))[part] for part in placement.split(ids)]
    for shard, positions in enumerate(parts):
        assert positions.tolist() == np.flatnonzero(placement.shard_of(ids) == shard).tolist()


@pytest.mark.parametrize("stride", [1, 2, 3, 1024, 16384, 2**32, -1])
def test_rows_follow_capacities_within_two_percent(stride):
    counts = np.bincount(Placement.by_capacity([1, 2, 5]).shard_of(np.arange(400_000) * stride))
    assert np.allclose(counts, [50_000, 100_000, 250_000], rtol=0.02)


def test_sizes_are_read_as_people_write_them():
    sizes = ["4096", "1.5 kib", "2Gi", "500MB"]
    assert list(map(parse_size, sizes)) == [4096, 1536, 2 << 30, 500_000_000]
    with pytest.raises(InvalidInputError):
        parse_size("-1GiB")
