import threading

import numpy as np
import pytest
import torch

from ps_client import Client, errors
from tests.support.servers import free_port, wait_until
from trainer_hooks import RawEmbeddingStreamer


@pytest.fixture
def streamer_for(shared_server, model_name):
    made = []

    def make(names=("user", "item"), offsets=(100, 0), sizes=(10, 5), **options):
        options = {"ps_server_port": shared_server.port, "model_name": model_name, **options}
        made.append(RawEmbeddingStreamer(names, offsets, sizes, **options))
        return made[-1]

    yield make
    for streamer in made:
        streamer.close()


def rows_of(client, table):
    return {
        i: row.tolist() for b in client.scan(table) for i, row in zip(b.ids, b.rows, strict=True)
    }


def numbered(count, width=2):
    return torch.arange(count, dtype=torch.float32)[:, None].repeat(1, width)


@pytest.mark.parametrize("sizes", [(10, 5), (0, 10, 15)], ids=["each", "cumulative"])
def test_linear_indices_become_tables_and_global_ids(streamer_for, client, sizes):
    streamer = streamer_for(sizes=sizes)
    streamer.stream(torch.tensor([9, -1, 10, 0, 9, 14]), numbered(6), count=torch.tensor([5]))
    streamer.flush()
    assert rows_of(client, "user") == {100: [3, 3], 109: [4, 4]}
    assert rows_of(client, "item") == {0: [2, 2]}


def test_upstreams_spelling_of_the_port_works(streamer_for, client, shared_server):
    port = shared_server.port
    streamer = streamer_for(ps_server_port=None, res_server_port=port, res_store_shards=4)
    streamer.stream([0], numbered(1), step=7)
    streamer.flush()
    assert client.get("user", [100]).steps.tolist() == [7]


def test_two_different_servers_are_refused(streamer_for):
    with pytest.raises(errors.InvalidInputError, match="both"):
        streamer_for(res_server_port=free_port())


def test_the_caller_may_reuse_its_buffers_at_once(streamer_for, client):
    streamer, ids, rows = streamer_for(interval=600), np.array([3]), np.ones((1, 2), np.float32)
    streamer.stream(ids, rows)
    streamer.stream_rows("item", ids, rows)
    ids[:], rows[:] = 4, 9
    streamer.flush()
    assert (rows_of(client, "user"), rows_of(client, "item")) == ({103: [1, 1]}, {3: [1, 1]})


def test_padded_column_shards_join_into_whole_rows(streamer_for, client):
    streamer = streamer_for(
        ["wide", "wide", "narrow"],
        [2, 2, 0],
        [3, 3, 1],
        table_dims=[2, 3, 1],
        column_offsets=[3, 0, 0],
        table_shapes=[(8, 5), (8, 5), (1, 1)],
    )
    streamer.stream([1, 4, 6, 0], numbered(4, width=4))
    streamer.flush()
    assert rows_of(client, "wide") == {3: [1, 1, 1, 0, 0]}  # row 2 still lacks columns
    assert rows_of(client, "narrow") == {0: [2]}
    assert client.table("wide").num_rows == 8


def test_thousands_of_tables_are_streamed(streamer_for, client):
    count = 2000
    streamer = streamer_for([f"t{i}" for i in range(count)], [0] * count, [2] * count)
    streamer.stream(np.arange(1, 2 * count, 2), numbered(count))
    streamer.flush()
    assert len(client.tables()) == count
    assert rows_of(client, "t1999") == {1: [1999, 1999]}


def test_identities_become_raw_ids(streamer_for, client):
    streamer = streamer_for()
    streamer.stream([1, 2], numbered(2).bfloat16(), torch.tensor([[-77], [2**40]]))
    streamer.flush()
    assert client.get("user", [2**40], by_raw_id=True).rows.tolist() == [[1, 1]]


def test_deleted_rows_go_missing(streamer_for, client):
    streamer = streamer_for()
    streamer.stream([0, 1], numbered(2))
    streamer.delete("user", [100])
    streamer.flush()
    assert rows_of(client, "user") == {101: [1, 1]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 15], numbered(2)), "15 is out of range"),
        (([1, -2], numbered(2)), "-2 is out of range"),
        (([1, 2], numbered(3)), "a row of weights each"),
        (([10, 1], numbered(2, width=3)), "width 2, not 3"),
        (([10, 1], numbered(2).half()), "float32, but these are float16"),
        (([1], numbered(1), None, None, 2), "count must be"),
        (([1], numbered(1), None, [1]), "runtime_meta of its first rows"),
        (([10], numbered(1), None, [[1] * 9]), "at most 8 columns"),
        (([1.5], numbered(1)), "must be integers"),
    ],
)
def test_a_bad_call_sends_nothing(streamer_for, client, arguments, message):
    streamer = streamer_for()
    streamer.stream([0], numbered(1))
    with pytest.raises(errors.InvalidInputError, match=message):
        streamer.stream(*arguments)
    streamer.flush()
    assert [table.name for table in client.tables()] == ["user"]
    assert rows_of(client, "user") == {100: [0, 0]}


def test_rows_go_out_by_time_without_a_flush(streamer_for, client):
    streamer = streamer_for(interval=0.05)
    streamer.stream([0], numbered(1))
    wait_until(lambda: streamer.stats().delivered_step == 1)
    assert rows_of(client, "user") == {100: [0, 0]}


def test_calls_from_several_threads_all_arrive(streamer_for, client):
    streamer = streamer_for(["t"], [0], [400], every_steps=7)

    def work(first):
        for index in range(first, first + 100):
            streamer.stream([index], numbered(1) + index)

    threads = [threading.Thread(target=work, args=(first,)) for first in range(0, 400, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    streamer.flush()
    assert rows_of(client, "t") == {i: [i, i] for i in range(400)}
    assert client.progress().step == 400


def test_rows_handed_over_while_the_server_is_down_arrive_later(server):
    server.kill()
    with RawEmbeddingStreamer(["t"], [0], [4], server.port, interval=0.05) as streamer:
        for step in range(50):
            streamer.stream([step % 4], numbered(1) + step)
        with pytest.raises(errors.FlushTimeoutError):
            streamer.flush(timeout=0.2)
        server.start()
    with Client(server.address) as client:
        assert rows_of(client, "t") == {0: [48, 48], 1: [49, 49], 2: [46, 46], 3: [47, 47]}


def test_fbgemms_settings_are_accepted_and_its_list_of_tables_counts(streamer_for, client):
    streamer = streamer_for(
        res_chunk_size=500_000,
        res_num_consumers=8,
        res_num_uvm_hit_copy_threads=4,
        res_num_hbm_copy_threads=4,
        res_enabled_tables=["item"],
        enable_hbm_streaming=True,
        res_hbm_drain_interval=1,
        res_use_copy_done_token=False,
    )
    streamer.stream([0, 11], numbered(2), use_hbm=True, blocking_tensor_copy=False)
    streamer.join_stream_tensor_copy_thread()
    streamer.join_hbm_dispatch_and_workers()
    streamer.flush()
    assert [table.name for table in client.tables()] == ["item"]
    assert rows_of(client, "item") == {1: [1, 1]}


def test_runtime_meta_is_stored_with_its_rows(streamer_for, client):
    streamer, large = streamer_for(), 2**62 + 1
    meta = torch.tensor([[large, 1], [5, 6], [-7, 8], [0, 0]])
    streamer.stream([12, -1, 10, 0], numbered(4), runtime_meta=meta, count=3)
    streamer.stream([11], numbered(1))
    streamer.flush()
    (batch,) = client.scan("item", state=True)
    assert batch.state["runtime_meta_0"].tolist() == [-7, 0, large]
    assert batch.state["runtime_meta_1"].tolist() == [8, 0, 1]


@pytest.mark.parametrize(("before", "token", "after"), [(0, None, 0), (6, 7, 7)])
def test_buffers_are_read_only_once_the_flag_says_so(streamer_for, client, before, token, after):
    streamer, rows, flag = streamer_for(), torch.zeros(1, 2), torch.tensor([before])
    threading.Timer(0.05, lambda: (rows.fill_(3), flag.fill_(token or 1))).start()
    streamer.stream([10], rows, None, None, None, True, False, flag, expected_flag_value=token)
    streamer.flush()
    assert rows_of(client, "item") == {0: [3, 3]}
    assert flag.item() == after
    with pytest.raises(errors.NotReadyError, match="copy_done_flag is still"):
        streamer_for(timeout=0.01).stream([10], rows, copy_done_flag=flag, expected_flag_value=9)
