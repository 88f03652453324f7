import ml_dtypes
import numpy as np
import pytest

from ps_client import Client, StateField, TableSchema, errors
from tests.support.servers import free_port
from tests.support.tables import as_dict, contents, put_once, random_rows

EDGE_IDS = [-(2**63), -1, 0, 2**31, 5, 2**32 + 5, 2**63 - 1]


def test_edge_ids_stay_distinct(any_client):
    any_client.create_table("user", dim=4)
    rows = random_rows(len(EDGE_IDS))
    expected = put_once(any_client, "user", EDGE_IDS, rows, step=7)
    got = any_client.get("user", EDGE_IDS)
    assert got.found.all() and got.rows.tobytes() == rows.tobytes() and set(got.steps) == {7}
    assert contents(any_client, "user") == expected
    assert list(contents(any_client, "user", first=-1, last=2**31)) == [-1, 0, 5, 2**31]
    assert any_client.count("user") == 7


def test_a_missing_row_differs_from_a_row_of_zeros(any_client):
    any_client.create_table("t", dim=4)
    put_once(any_client, "t", [1], np.zeros((1, 4), np.float32))
    got = any_client.get("t", [2, 1, 2, 1])
    assert got.found.tolist() == [False, True, False, True]
    assert got.steps.tolist() == [-1, 1, -1, 1]
    assert any_client.get("t", []).rows.shape == (0, 4)


def test_the_last_write_wins_whatever_its_step(any_client):
    any_client.create_table("t", dim=1)
    with any_client.writer() as writer:
        writer.put("t", [1, 2, 1, 3], [[1], [2], [3], [4]], step=9)
        writer.delete("t", [2, 3, 99], step=5)
        writer.put("t", [3], [[5]], step=1)
    got = any_client.get("t", [1, 2, 3])
    assert got.rows[:, 0].tolist() == [3, 0, 5] and got.steps.tolist() == [9, -1, 1]


def test_a_call_of_any_size_works(any_client):
    any_client.create_table("t", dim=128)
    ids = np.random.default_rng(0).permutation(150_000)
    rows = random_rows(len(ids), 128)
    with any_client.writer() as writer:
        writer.put("t", ids, rows, step=1)
    assert np.array_equal(any_client.get("t", ids).rows, rows)
    assert np.array_equal(np.concatenate([b.ids for b in any_client.scan("t")]), np.sort(ids))


def test_put_copies_its_arrays(client):
    client.create_table("t", dim=4)
    ids, rows = np.arange(3), random_rows(3)
    expected = as_dict(ids, rows)
    with client.writer(paced=True) as writer:
        writer.put("t", ids, rows)
        ids += 10
        rows[:] = 0
    assert contents(client, "t") == expected


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "int64", "bool"])
def test_each_type_comes_back_bit_for_bit(client, dtype):
    tensor = (random_rows(2 * 3, 5) * 3).astype(dtype).reshape(2, 3, 5)
    schema = TableSchema.for_tensor("b", tensor.shape, dtype, kind="buffer")
    with client.writer() as writer:
        writer.declare(schema)
        writer.put("b", range(schema.num_rows), schema.to_rows(tensor))
    table = client.table("b")
    assert table.schema == schema
    assert table.to_tensor(client.get("b", [0, 1]).rows).tobytes() == tensor.tobytes()


def test_torch_tensors_are_taken(client):
    torch = pytest.importorskip("torch")
    client.create_table("t", dim=4, dtype=torch.bfloat16)
    rows = torch.randn(3, 4).bfloat16().requires_grad_()
    with client.writer() as writer:
        writer.put("t", torch.tensor([4, 5, 6], dtype=torch.int32), rows, step=torch.tensor(3))
    assert client.get("t", torch.arange(4, 7)).rows.astype("float32").tolist() == rows.tolist()


def test_creating_is_idempotent_and_num_rows_may_grow(any_client):
    first = any_client.create_table("t", dim=4, num_rows=10)
    assert any_client.create_table("t", dim=4, num_rows=10) == first
    with any_client.writer() as writer:
        writer.put("t", [9], random_rows(1))
        assert any_client.create_table("t", dim=4, num_rows=20).id == first.id
        writer.put("t", [19], random_rows(1))
    assert list(contents(any_client, "t")) == [9, 19]
    for other in ({"dim": 8}, {"dim": 4, "dtype": "float16"}, {"dim": 4, "num_rows": 5}):
        with pytest.raises(errors.ConflictError, match="drop it first"):
            any_client.create_table("t", **other)


def test_a_dropped_table_comes_back_empty_with_a_new_id(any_client):
    old = any_client.create_table("t", dim=4)
    put_once(any_client, "t", range(50), random_rows(50))
    any_client.drop_table("t")
    assert any_client.tables() == []
    assert any_client.create_table("t", dim=8).id != old.id
    assert contents(any_client, "t") == {}


def test_readers_may_give_a_suffix_and_writers_may_not(any_client):
    for name in ("sparse.bags.user", "sparse.bags.item", "other.item"):
        any_client.create_table(name, dim=4)
    assert any_client.get("user", [1]).table.name == "sparse.bags.user"
    with pytest.raises(errors.InvalidInputError, match="matches 2 tables"):
        any_client.get("item", [1])
    with pytest.raises(errors.NotFoundError, match=r"did you mean 'sparse\.bags\.user'"):
        any_client.get("usr", [1])
    with pytest.raises(errors.NotFoundError, match="exact name"):
        any_client.drop_table("user")
    with any_client.writer() as writer, pytest.raises(errors.NotFoundError, match="exact name"):
        writer.put("user", [1], random_rows(1))


@pytest.mark.parametrize(
    ("ids", "rows", "cause"),
    [
        ([1], random_rows(1, 3), "width 4, not 3"),
        ([1], random_rows(1, dtype="float64"), "these are float64"),
        ([1, 2], random_rows(1), "2 ids need rows of shape"),
        ([1, 10], random_rows(2), "id 10 is outside"),
        ([-1], random_rows(1), "id -1 is outside"),
        ([1.5], random_rows(1), "must be integers"),
        ([2**64], random_rows(1), "must be integers"),
        ([[1]], random_rows(1), "one-dimensional"),
        ([1], [["a", "b", "c", "d"]], "convert them"),
    ],
)
def test_a_bad_put_is_refused_whole_and_the_writer_goes_on(client, ids, rows, cause):
    client.create_table("t", dim=4, num_rows=10)
    with client.writer() as writer:
        with pytest.raises(errors.InvalidInputError, match=cause):
            writer.put("t", ids, rows)
        writer.put("t", [3], random_rows(1))
    assert list(contents(client, "t")) == [3]


def test_column_slices_make_a_row_only_together(any_client):
    state = (StateField("sum"), StateField("mean", per_row=True))
    any_client.create_table("t", dim=6, state=state)
    ids, rows = np.arange(20), random_rows(20, 6)

    def put(writer, start, stop, step):
        part = rows[:, start:stop]
        moments = {"sum": part * 2, "mean": np.full(20, start, np.float32)}
        writer.put("t", ids, part, step, column=start, state=moments)

    with any_client.writer() as writer:
        put(writer, 0, 2, step=5)
        writer.flush()
        assert not any_client.get("t", ids).found.any() and contents(any_client, "t") == {}
        assert any_client.get("t", ids, columns=(0, 2)).found.all()
        put(writer, 2, 6, step=3)
    got = any_client.get("t", ids, state=True)
    assert np.array_equal(got.rows, rows) and np.array_equal(got.state["sum"], rows * 2)
    assert set(got.steps) == {3} and np.allclose(got.state["mean"], 2 * 4 / 6)

    rows[:, :3] += 1
    with any_client.writer() as writer:  # the next run slices differently
        put(writer, 0, 3, step=9)
        writer.delete("t", [0], columns=(0, 3))
    assert contents(any_client, "t") == as_dict(ids[1:], rows[1:])
    assert any_client.get("t", [1], columns=(0, 3)).steps.tolist() == [9]


def test_raw_ids_find_their_rows_until_evicted(any_client):
    any_client.create_table("t", dim=1, num_rows=8, raw_ids=True)
    with any_client.writer() as writer:
        writer.put("t", [0, 1, 2], [[10], [11], [12]], 1, raw_ids=[-5, 2**40, 7])
        writer.flush()
        writer.put("t", [0, 1], [[20], [21]], 2, raw_ids=[2**40, 99])
        writer.delete("t", [2])
    got = any_client.get("t", [-5, 2**40, 7, 99, 0], by_raw_id=True)
    assert got.found.tolist() == [False, True, False, True, False]
    assert got.rows[got.found, 0].tolist() == [20, 21] and got.ids[got.found].tolist() == [0, 1]


def test_the_address_and_model_come_from_the_environment(monkeypatch):
    assert (Client().address, Client().model) == ("127.0.0.1:50051", "default")
    monkeypatch.setenv("LOCAL_RES_PORT", "7001")
    assert Client().address == "127.0.0.1:7001"
    monkeypatch.setenv("PS_ADDRESS", "localhost:7002")
    monkeypatch.setenv("PS_MODEL", "ads")
    assert (Client().address, Client().model) == ("localhost:7002", "ads")
    with pytest.raises(errors.InvalidInputError, match="HOST:PORT"):
        Client("localhost")


def test_an_unreachable_server_is_named():
    address = f"127.0.0.1:{free_port()}"
    with Client(address, timeout=0.2) as client, pytest.raises(ConnectionError, match=address):
        client.tables()
