import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ps_client import Client, Writer
from ps_core.errors import FencedError, InvalidInputError, NotFoundError
from ps_core.schema import StateField
from tests.support.servers import wait_until
from tests.support.ssd import EDGE_IDS
from trainer_hooks import EmbeddingKVDB

LAYOUT = {
    "table_names": ["user", "item"],
    "table_offsets": [100, 0],
    "table_sizes": [0, 10, 15],
    "table_dims": [4, 2],
}
STATE = [StateField("sum"), StateField("count", "int64", per_row=True)]


def numbered(count, width=4):
    return np.arange(count * width, dtype=np.float32).reshape(count, width)


def test_linear_indices_and_global_ids_name_the_same_rows(tmp_path):
    rows = numbered(4, 6)
    with EmbeddingKVDB(tmp_path, **LAYOUT, state=STATE) as db:
        state = {"sum": -rows, "count": np.arange(4)}
        db.set(torch.tensor([3, -1, 12, 3]), torch.from_numpy(rows), state)
    with EmbeddingKVDB(tmp_path, **LAYOUT, state=STATE) as db:
        user, item = db.get([103, 3], table="user"), db.get([2], table="item")
        linear = db.get([12, -1, 4, 3])
    assert user.found.tolist() == [True, False]
    assert user.rows[0].tolist() == [18, 19, 20, 21]
    assert (item.rows.tolist(), item.state["sum"].tolist()) == ([[12, 13]], [[-12, -13]])
    assert linear.found.tolist() == [True, False, False, True]
    assert linear.rows.tolist() == [[12, 13, 0, 0], [0] * 4, [0] * 4, [18, 19, 20, 21]]
    assert linear.state["count"].tolist() == [2, 0, 0, 3]


def test_any_id_has_its_own_row_and_zeros_are_not_absence(tmp_path):
    with EmbeddingKVDB(tmp_path, ["user"], table_dims=1, dtype="bfloat16") as db:
        db.set(EDGE_IDS, torch.arange(7, dtype=torch.bfloat16)[:, None], table="user")
        db.delete([5], table="user")
        got = db.get([*EDGE_IDS, 6], table="user")
    assert got.rows.astype(int).ravel().tolist() == [0, 1, 2, 3, 0, 5, 6, 0]
    assert got.found.tolist() == [True] * 4 + [False, True, True, False]


@pytest.mark.parametrize(
    ("ids", "rows", "options", "error", "message"),
    [
        ([0, 15], numbered(2), {}, InvalidInputError, "out of range"),
        ([0, 1], numbered(2, 3), {}, InvalidInputError, "of shape"),
        ([0, 1], numbered(3), {}, InvalidInputError, "of shape"),
        ([0, 1], np.zeros((2, 4)), {}, InvalidInputError, "must be float32"),
        ([0, 1], numbered(2), {"state": {"sum": numbered(2)}}, InvalidInputError, "all of"),
        ([0, 1], numbered(2), {"step": -1}, InvalidInputError, "a step"),
        ([0, 1], numbered(2), {"table": "item"}, InvalidInputError, "of shape"),
        ([0, 1], numbered(2), {"table": "usr"}, NotFoundError, "did you mean 'user'"),
    ],
)
def test_nothing_of_a_bad_batch_is_stored(tmp_path, ids, rows, options, error, message):
    with EmbeddingKVDB(tmp_path, **LAYOUT, state=STATE) as db:
        with pytest.raises(error, match=message):
            db.set(ids, rows, **options)
        assert not db.get(np.arange(15)).found.any()


def test_a_closed_kvdb_says_so(tmp_path):
    db = EmbeddingKVDB(tmp_path, **LAYOUT)
    db.close()
    with pytest.raises(InvalidInputError, match="closed"):
        db.get([0])


def test_without_the_flag_there_is_no_thread_and_nothing_reaches_the_server(tmp_path, client):
    threads = set(threading.enumerate())
    with EmbeddingKVDB(tmp_path, **LAYOUT, address=client.address, model_name=client.model) as db:
        db.set([0], numbered(1))
        db.flush()
        assert set(threading.enumerate()) <= threads
    assert not client.tables()


def test_with_the_flag_what_is_set_and_deleted_is_streamed(tmp_path, client, shared_server):
    streaming = {
        "enable_raw_embedding_streaming": True,
        "res_server_port": shared_server.port,
        "model_name": client.model,
        "optimizer_state": True,
        "interval": 0.05,
    }
    with EmbeddingKVDB(tmp_path, **LAYOUT, state=STATE, **streaming) as db:
        db.set([0, 1, 11], numbered(3), {"sum": -numbered(3), "count": np.arange(3)}, step=7)
        wait_until(lambda: client.tables() and client.progress().step == 7)  # with no flush
        assert client.get("item", [1], state=True).state["sum"].tolist() == [[-8, -9]]
        db.delete([0], step=8)
    user = client.get("user", [100, 101])
    assert (user.found.tolist(), user.rows[1].tolist()) == ([False, True], [4, 5, 6, 7])
    assert (client.progress().step, client.progress().settled) == (8, True)


def test_column_shards_join_on_the_server(tmp_path, client):
    with EmbeddingKVDB(
        tmp_path,
        ["wide", "wide"],
        [0, 0],
        [3, 3],
        table_dims=2,
        table_shapes=[(3, 4)] * 2,
        column_offsets=[0, 2],
        enable_raw_embedding_streaming=True,
        address=client.address,
        model_name=client.model,
    ) as db:
        db.set([1, 4], numbered(2, 2))
        assert db.get([1], table="wide", column=2).rows.tolist() == [[2, 3]]
        with pytest.raises(InvalidInputError, match="give one as column"):
            db.get([1], table="wide")
        with pytest.raises(InvalidInputError, match="id 3 is outside"):
            db.get([3], table="wide", column=0)
        assert db.stream.verify().ok
    assert client.get("wide", [1]).rows.tolist() == [[0, 1, 2, 3]]


def test_a_wiped_server_gets_the_rows_again_from_disk(tmp_path, server):
    options = {"enable_raw_embedding_streaming": True, "ps_server_port": server.port}
    with EmbeddingKVDB(tmp_path / "kvdb", **LAYOUT, **options) as db:
        db.set(np.arange(15), numbered(15))
        db.flush()
        server.kill()
        server.wipe()
        server.start()
    with Client(server.address) as client:
        assert np.array_equal(client.get("user", np.arange(100, 110)).rows, numbered(10))


def test_a_flush_waits_for_the_thread_that_starts_the_stream(tmp_path, to, client, monkeypatch):
    track, starting = Writer.track, threading.Event()

    def slow_track(*arguments, **options):
        starting.set()
        wait_until(lambda: db.stream._loop._jobs.qsize() >= 2)  # both set and flush now wait
        track(*arguments, **options)

    monkeypatch.setattr(Writer, "track", slow_track)
    db = EmbeddingKVDB(tmp_path, **LAYOUT, enable_raw_embedding_streaming=True, **to)
    with db, ThreadPoolExecutor(1) as pool:
        setting = pool.submit(db.set, [0], numbered(1))
        assert starting.wait(60)
        db.flush()
        assert client.get("user", [100]).found.all()
        setting.result()


def test_stop_on_error_refuses_changes_once_streaming_has_failed(tmp_path, to):
    options = {"enable_raw_embedding_streaming": True, **LAYOUT, **to}
    old = EmbeddingKVDB(tmp_path / "old", **options, stop_on_error=True)
    old.flush()
    with EmbeddingKVDB(tmp_path / "new", **options, takeover=True) as new:
        new.flush()
    for call in (old.flush, lambda: old.set([0], numbered(1)), old.close):
        with pytest.raises(FencedError):
            call()
