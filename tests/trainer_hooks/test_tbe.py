"""A bare FBGEMM TBE, which needs no TorchRec."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

import trainer_hooks
from ps_client import errors
from ps_core import torch_versions
from tests.support.installing import installed
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.tbes import assert_exact, fit, make_tbe

pytestmark = pytest.mark.torchrec  # so that it runs on each FBGEMM version


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_just_the_trained_rows_are_sent_after_the_full_send(to, client, precision, dtype):
    tbe = make_tbe(weights_precision=precision, feature_table_map=[0, 0, 1])
    with trainer_hooks.attach(tbe, **to, interval=600) as stream:
        stream.flush()
        with torch.no_grad():
            tbe(torch.tensor([7, 7, 7]), torch.arange(4))
        fit(tbe, [1, 19], [1, 2], [0, 8], dtype=dtype)
        stream.flush()
        assert stream.stats().rows_sent == 29 + 5
    assert_exact(client, tbe)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_an_id_out_of_bounds_trains_row_zero_and_that_is_sent(to, client, index_type):
    tbe = make_tbe(embedding_table_index_type=index_type)
    with trainer_hooks.attach(tbe, **to) as stream:
        stream.flush()
        before = tbe.split_embedding_weights()[0][0].clone()
        fit(tbe, [25], [3])
        assert not torch.equal(before, tbe.split_embedding_weights()[0][0])
    assert_exact(client, tbe)


def test_several_forwards_before_one_backward_are_one_step(to, client):
    tbe = make_tbe()
    with trainer_hooks.attach(tbe, **to) as stream:
        stream.flush()
        outputs = [tbe(torch.tensor([i, i]), torch.arange(3)) for i in range(3)]
        empty = tbe(torch.zeros(0, dtype=torch.int64), torch.zeros(3, dtype=torch.int64))
        torch.stack([*outputs, empty]).sum().backward()
    assert client.progress().step == 1
    assert_exact(client, tbe)


def test_the_flag_and_install_stream_a_bare_tbe_under_its_own_names(to, client):
    with installed(**to):
        placed = ops.RESParams(table_names=["user", "item"], table_offsets=[100, 0])
        flagged = make_tbe(enable_raw_embedding_streaming=True, res_params=placed)
        plain = make_tbe()
        model = torch.nn.ModuleDict({"on": flagged, "off": plain})
        with torch.no_grad():
            flagged(torch.tensor([1, 2]), torch.arange(3))
        fit(flagged, [1], [2])
        assert "prefetch" not in vars(flagged)
        with trainer_hooks.attach(model) as stream:
            assert stream.step == 1
    assert sorted(table.name for table in client.tables()) == ["on.item", "on.user"]
    user = flagged.split_embedding_weights()[0]
    assert client.get("user", range(100, 120)).rows.tolist() == user.tolist()


def flagged_with_a_list(*enabled):
    tbe = make_tbe()
    tbe.enable_raw_embedding_streaming = True
    tbe.res_params = SimpleNamespace(table_names=["a", "b"], res_enabled_tables=list(enabled))
    return tbe


def test_resume_brings_back_a_table_that_the_list_leaves_out(to):
    trained, resumed = flagged_with_a_list("a"), flagged_with_a_list("a")
    with trainer_hooks.resume(trained, **to):
        fit(trained, [1], [2])
    trainer_hooks.resume(resumed, **to).close()
    assert torch.equal(resumed.split_embedding_weights()[1], trained.split_embedding_weights()[1])


def test_a_misspelt_name_in_the_list_of_tables_gives_a_warning(to, client):
    tbe = flagged_with_a_list("a", "bb")
    with pytest.warns(UserWarning, match="'bb'"), trainer_hooks.attach(tbe, **to) as stream:
        stream.flush()
    assert [table.name for table in client.tables()] == ["a"]


def test_a_row_is_never_torn_and_its_state_and_step_are_its_own(to):
    tbe = make_tbe([(3000, 64)], optimizer=EmbOptimType.EXACT_ADAGRAD)
    (weights,) = tbe.split_embedding_weights()
    weights.zero_()
    history, seen = [0.0], []
    with trainer_hooks.attach(tbe, **to, every_steps=1, optimizer_state=True) as stream:
        (part,) = stream._parts
        read = part.read
        part.read = lambda ids: seen.append(batch := read(ids)) or batch
        while len({int(batch.steps[0]) for batch in seen if len(batch)}) < 15:
            fit(tbe, list(range(3000)))
            history.append(weights[0, 0].item())
    for batch in seen:
        # Every gradient is 1, so Adagrad's sum counts the steps.
        assert (batch.state["sum"] == batch.steps[:, None]).all()
        assert (batch.rows == np.float32(history)[batch.steps][:, None]).all()


@pytest.mark.parametrize("kind", [EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD])
def test_a_restored_tbe_goes_on_bit_for_bit(to, kind):
    first, second = make_tbe(optimizer=kind), make_tbe(optimizer=kind)
    with trainer_hooks.attach(first, **to, optimizer_state=True):
        fit(first, [1, 2], [3, 4])
    assert trainer_hooks.restore(second, **to) == 1
    for tbe in (first, second):
        fit(tbe, [2, 5], [3, 3])
    assert torch.equal(first.weights_host, second.weights_host)


class CountingProxy(Proxy):
    """Counts the bytes that pass, both ways."""

    def __init__(self, port):
        self.sizes = []
        super().__init__(port)

    def _pump(self, source, sink):
        def sendall(data):
            self.sizes.append(len(data))
            sink.sendall(data)

        super()._pump(source, SimpleNamespace(sendall=sendall, shutdown=sink.shutdown))


def test_one_bad_row_in_a_million_is_found_and_repaired_cheaply(shared_server, client):
    tbe = make_tbe([(1_000_000, 4)])
    (weights,) = tbe.split_embedding_weights()
    with (
        CountingProxy(shared_server.port) as proxy,
        trainer_hooks.attach(
            tbe, proxy.address, model_name=client.model, check_rows=False
        ) as stream,
    ):
        stream.flush()
        weights.numpy()[765_432, 3] = 42  # behind the stream's back
        proxy.sizes.clear()
        result = stream.verify(repair=True)
        assert result.ok
        assert list(result.repaired) == ["table_0"]
        assert result.repaired["table_0"].tolist() == [765_432]
        assert stream.stats().rows_sent == 1_000_001
        assert 0 < sum(proxy.sizes) < weights.nbytes / 100
    assert client.get("table_0", [765_432]).rows[0, 3] == 42
    client.drop_table("table_0")


def test_verify_names_the_rows_that_differ(to):
    tbe = make_tbe()
    with trainer_hooks.attach(tbe, **to) as stream:
        stream.flush()
    tbe.split_embedding_weights()[1][[2, 8]] += 1
    assert str(stream.verify()) == "table_1: rows 2, 8 differ"


def test_rows_are_read_from_a_uvm_cache_and_it_is_never_flushed(to, client, monkeypatch):
    """A CPU has no such cache. This one has a line for row 2 of the second table."""

    def look_up(indices, state, *_):
        return torch.where(indices == state[0], 1, -1).int()

    tbe = make_tbe(feature_table_map=[0, 0, 1])
    tbe.lxu_cache_weights, tbe.lxu_cache_state = torch.rand(2, 12), torch.tensor([102])
    tbe.cache_hash_size_cumsum, tbe.flush = torch.tensor([-1, -1, 100, 109]), None
    monkeypatch.setattr(torch.ops.fbgemm, "lxu_cache_lookup", look_up)
    with trainer_hooks.attach(tbe, **to) as stream:
        stream.flush()
    tbe.split_embedding_weights()[1][2] = tbe.lxu_cache_weights[1, :8]
    assert_exact(client, tbe)

    tbe.lxu_cache_weights = tbe.lxu_cache_weights.half()
    with pytest.raises(errors.InvalidInputError, match="set cache_precision"):
        trainer_hooks.attach(tbe, **to)


def test_fbgemms_own_streamer_is_turned_off_and_the_flag_still_counts(to, client):
    model = torch.nn.ModuleList([make_tbe(enable_raw_embedding_streaming=True), make_tbe()])
    model[0].res_weights = torch.zeros(1000, 8)
    for _ in range(2):
        with trainer_hooks.attach(model, **to) as stream:
            stream.flush()
    assert not model[0].enable_raw_embedding_streaming
    assert not copy.deepcopy(model[0]).res_weights.numel()
    assert sorted(table.name for table in client.tables()) == ["0.table_0", "0.table_1"]


@pytest.mark.parametrize("method", ["ema_inplace", "ensemble_and_swap"])
def test_an_optimizer_that_rewrites_whole_tables_is_streamed(to, client, method):
    tbe = make_tbe()
    averages = [[None, torch.rand_like(rows)] for rows in tbe.split_embedding_weights()]
    tbe.split_optimizer_states = lambda: averages  # as only the ensemble's kernels keep them
    mode = {"step_ema": 2, "step_swap": 2, "step_start": 0, "step_ema_coef": 0.5, "step_mode": 2}
    with trainer_hooks.attach(tbe, **to, interval=600) as stream:
        for step in range(1, 7):
            tbe.iter_cpu.fill_(step)
            getattr(tbe, method)(mode)
            fit(tbe, list(range(9)), list(range(9)))
            stream.flush()
            assert_exact(client, tbe)


def test_a_dense_tbe_is_streamed(to, client):
    tbe = ops.DenseTableBatchedEmbeddingBagsCodegen([(20, 4), (9, 8)], use_cpu=True)
    with trainer_hooks.attach(tbe, **to, every_steps=1) as stream:
        stream.flush()
        fit(tbe, [1], [2])
        torch.optim.SGD(tbe.parameters(), 0.1).step()
        wait_until(lambda: stream.stats().run_step == 1)
        assert_exact(client, tbe)


def test_load_state_dict_resends_and_a_deep_copy_does_not_stream(to, client):
    tbe = make_tbe()
    with trainer_hooks.attach(tbe, **to) as stream:
        stream.flush()
        twin = copy.deepcopy(tbe)
        fit(twin, [1], [2])
        assert stream.step == 0
        tbe.load_state_dict(twin.state_dict())
    assert_exact(client, twin)


def test_an_untested_version_gives_a_warning(to, monkeypatch):
    monkeypatch.setattr("fbgemm_gpu.__version__", "3.0.1")
    torch_versions.check_version.cache_clear()
    with pytest.warns(UserWarning, match="tested with fbgemm_gpu 1.8 and 1.9, not 3.0.1"):
        trainer_hooks.attach(make_tbe(), **to).close()


def test_a_missing_private_attribute_gives_a_clear_error(to):
    tbe = make_tbe()
    del tbe.feature_table_map
    with pytest.raises(errors.PSError, match=r"no attribute 'feature_table_map'.*tested set"):
        trainer_hooks.attach(tbe, **to)
    assert "forward" not in vars(tbe)
