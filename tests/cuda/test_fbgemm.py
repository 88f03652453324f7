"""FBGEMM's TBE on a GPU, in each place where it can keep its rows."""

import pytest
import torch

import trainer_hooks
from ps_client import errors
from tests.support.gpu import lag
from tests.support.installing import installed
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, stored_tensor

ops = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
Place, Type = ops.EmbeddingLocation, ops.SparseType
ROWS = 4000
CACHED = (Place.MANAGED_CACHING, Place.DEVICE, Place.MANAGED_CACHING)
LAYOUTS = {"device": (Place.DEVICE,) * 3, "managed": (Place.MANAGED,) * 3, "cached": CACHED}


def make_tbe(places, seed=0, **options):
    """The cache holds few of the rows, so they come and go."""
    torch.manual_seed(seed)
    specs = [(ROWS, 8 * (1 + t), place, ops.ComputeDevice.CUDA) for t, place in enumerate(places)]
    defaults = {"optimizer": ops.OptimType.EXACT_ROWWISE_ADAGRAD, "stochastic_rounding": False}
    tbe = ops.SplitTableBatchedEmbeddingBagsCodegen(
        specs, [0, 0, 1, 2], cache_sets=8, learning_rate=0.1, **defaults | options
    )
    tbe.init_embedding_weights_uniform(-1, 1)
    return tbe


def batch(step):
    ids = (torch.arange(400, device="cuda") * 37 + step * 555) % ROWS
    return ids, torch.arange(401, device="cuda")


def fit(tbe, steps):
    for step in steps:
        lag(2)
        tbe(*batch(step)).square().sum().backward()


def tables_of(tbe):
    tbe.flush()
    torch.cuda.synchronize()
    return {f"table_{t}": rows.cpu() for t, rows in enumerate(tbe.split_embedding_weights())}


def assert_exact(client, tbe):
    stored = {table.name: stored_tensor(client, table) for table in client.tables()}
    assert_same_bits(stored, tables_of(tbe))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights_precision": Type.FP16, "cache_precision": Type.FP16, "stochastic_rounding": True},
        {"weights_precision": Type.FP16, "cache_precision": Type.FP32},
        {"cache_algorithm": ops.CacheAlgorithm.LFU, "optimizer": ops.OptimType.EXACT_SGD},
    ],
    ids=["float32", "float16", "wider_cache", "lfu_sgd"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_flag_streams_exactly_and_no_cache_is_flushed(to, client, layout, options):
    with installed(**to, every_steps=1, optimizer_state=True):
        tbe = make_tbe(LAYOUTS[layout], enable_raw_embedding_streaming=True, **options)
        tbe.flush = None
        fit(tbe, range(10))
        with trainer_hooks.attach(tbe) as stream:
            stream.flush()
            fit(tbe, range(10, 30))
            with torch.no_grad():  # this moves rows through the cache too
                tbe(*batch(99))
            wait_until(lambda: stream.stats().run_step == 30)
            assert stream.verify().ok
            assert stream.stats().full_sends == 3
            del tbe.flush
            assert_exact(client, tbe)


def test_a_cache_that_rounds_at_random_is_refused_by_name(to):
    options = {"weights_precision": Type.FP16, "cache_precision": Type.FP32}
    with pytest.raises(errors.InvalidInputError, match="cache_precision"):
        trainer_hooks.attach(make_tbe(CACHED, stochastic_rounding=True, **options), **to)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_never_waits_for_the_device(to, layout):
    tbe = make_tbe(LAYOUTS[layout])
    with trainer_hooks.attach(tbe, **to, every_steps=1) as stream:
        for warm in (False, True):
            stream.flush()
            lag(1500 * warm)
            fit(tbe, range(3))
        assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_restored_tbe_goes_on_bit_for_bit(to, layout):
    first, second = make_tbe(LAYOUTS[layout]), make_tbe(LAYOUTS[layout], seed=1)
    with trainer_hooks.attach(first, **to, optimizer_state=True):
        fit(first, range(5))
    fit(second, range(2))  # so that its cache holds other values
    assert trainer_hooks.restore(second, **to) == 5
    for tbe in (first, second):
        fit(tbe, range(5, 10))
    assert_same_bits(tables_of(second), tables_of(first))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_writes_in_place_are_sent(to, client, layout):
    tbe = make_tbe(LAYOUTS[layout])
    rows, *_ = tbe.split_embedding_weights()
    with trainer_hooks.attach(tbe, **to) as stream:
        writes = [rows[1234].zero_, rows.data.neg_, tbe.reset_cache_states, rows[77].zero_]
        for step, write in enumerate(writes):
            fit(tbe, [step])
            stream.flush()
            write()
            stream.flush()
            assert_exact(client, tbe)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_holds_single_rows_written_through_data(to, client, layout):
    tbe = make_tbe(LAYOUTS[layout])
    with trainer_hooks.attach(tbe, **to, interval=600) as stream:
        stream.flush()
        fit(tbe, range(3))
        for rows in tbe.split_embedding_weights():
            rows.data[[1, 2002, 3999]] = 7
        name = stream.async_snapshot().result(60).name
        for table, rows in tables_of(tbe).items():
            assert client.get(table, range(ROWS), snapshot=name).rows.tolist() == rows.tolist()


def test_the_hashes_of_tables_in_the_hosts_memory_are_there_too(to):
    with trainer_hooks.attach(make_tbe(CACHED), **to) as stream:
        hashes = [part._hashes._hashes for part in stream._parts]
        assert list(map(torch.ops.fbgemm.is_uvm_tensor, hashes)) == [True, False, True]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_that_pruning_resets_are_sent_without_a_flush(to, client, layout):
    tbe = make_tbe(LAYOUTS[layout])
    with trainer_hooks.attach(tbe, **to, interval=0.01, check_rows=False) as stream:
        fit(tbe, range(2))
        stream.flush()
        indices, offsets = torch.tensor([5, 37, 3001]), torch.tensor([0, 1, 3])
        features, buffers = torch.tensor([[0, 3], [0, 1]], dtype=torch.int32)
        tbe.reset_embedding_weight_momentum(indices, offsets, features, buffers)
        stream.set_step(3)
        wait_until(lambda: stream.stats().run_step == 3)
        assert not client.get("table_2", [37, 3001]).rows.any()
        assert_exact(client, tbe)


@pytest.mark.parametrize("evaluations", [0, 4])
@pytest.mark.parametrize("optimizer", ["ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB"])
def test_fused_adam_resumes_bit_for_bit(to, optimizer, evaluations):
    """It corrects its bias by FBGEMM's count of forward passes, which evaluation raises too."""
    options = {"optimizer": ops.OptimType[optimizer]}
    first, second = (make_tbe(LAYOUTS["device"], seed, **options) for seed in (0, 1))
    with trainer_hooks.resume(first, **to):
        fit(first, range(3))
        with torch.no_grad():
            for step in range(evaluations):
                first(*batch(step))
        fit(first, range(3, 5))
    with trainer_hooks.resume(second, **to) as stream:
        assert stream.step == 5
        fit(second, range(5, 10))
    fit(first, range(5, 10))
    assert_same_bits(tables_of(second), tables_of(first))


def test_capturing_a_step_is_refused_by_name(to):
    tbe, ids = make_tbe(LAYOUTS["device"]), batch(0)
    with trainer_hooks.attach(tbe, **to):
        with pytest.raises(errors.InvalidInputError, match="CUDA graph"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                tbe(*ids)


def test_a_step_that_was_captured_before_attaching_is_exact_at_each_flush(to, client):
    tbe = make_tbe([Place.DEVICE] * 3, optimizer=ops.OptimType.EXACT_SGD)
    ids, offsets = torch.ones(4, dtype=torch.int64).cuda(), torch.arange(5).cuda()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        tbe(ids, offsets).sum().backward()
    with torch.cuda.graph(graph, stream=side):
        tbe(ids, offsets).sum().backward()
    with trainer_hooks.attach(tbe, **to) as stream:
        for row in (1, 1001, 2001):
            ids.fill_(row)
            before = tbe.split_embedding_weights()[2][row].clone()
            graph.replay()
            stream.flush()
            assert not torch.equal(before, tbe.split_embedding_weights()[2][row])
            assert_exact(client, tbe)


def test_an_ssd_table_with_its_cache_on_the_gpu_streams(to, tmp_path):
    table = trainer_hooks.SSDTable("user", 8, cache_rows=500)
    options = {"enable_raw_embedding_streaming": True, "every_steps": 1, "learning_rate": 0.1} | to
    bags = trainer_hooks.SSDEmbeddingBags([table], tmp_path, device="cuda", **options)
    fit(bags, range(20))
    assert bags.stream.verify().ok
    bags.close()


def test_an_ssd_table_with_its_cache_on_the_gpu_agrees_with_one_on_the_cpu(tmp_path):
    from tests.support.ssd import VOCABULARY, draw, ids_at, loss_of

    found = []
    for device in ("cpu", "cuda"):
        tables = [trainer_hooks.SSDTable("user", 8, 20)]
        with trainer_hooks.SSDEmbeddingBags(tables, tmp_path / device, device=device) as bags:
            for seed in range(20):
                positions, offsets = draw(seed, 1)
                loss_of(bags(ids_at(positions).to(device), offsets.to(device)).cpu()).backward()
            found.append(bags.get("user", VOCABULARY).rows)
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)
