"""Models of torch alone: tables that an optimizer steps, dense tensors, and custom modules."""

import copy
import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn, optim

import trainer_hooks
from ps_client import RowBatch, errors
from ps_core.digest import IdRange
from tests.support.installing import uninstall
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of
from trainer_hooks.model.installation import install_all


def fit(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(30, (2, 3), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(ids).float().square().sum().backward()
        optimizer.step()


OPTIMIZERS = {
    "sgd": (False, lambda p: optim.SGD(p, 0.01)),
    "adamw": (False, lambda p: optim.AdamW(p, 0.01)),
    "nadam": (False, lambda p: optim.NAdam(p, 0.01)),
    "sparse-sgd": (True, lambda p: optim.SGD(p, 0.01)),
    "sparse-momentum": (True, lambda p: optim.SGD(p, 0.01, momentum=0.9)),
    "sparse-adagrad": (True, lambda p: optim.Adagrad(p, 0.01)),
    "sparse-adam": (True, lambda p: optim.SparseAdam(p, 0.01)),
}


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_embedding_is_kept_exact_without_a_flush(to, client, kind, name):
    sparse, make = OPTIMIZERS[name]
    model = nn.Sequential(kind(30, 4, sparse=sparse))
    with trainer_hooks.attach(model, **to, every_steps=1) as stream:
        stream.flush()
        optimizer = make(model.parameters())
        for step in range(4):
            fit(model, optimizer, [step])
            wait_until(lambda: stream.stats().run_step == stream.step)
            assert_server_has(client, model.state_dict())


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"sparse-momentum"}))
@pytest.mark.parametrize("steps", [0, 3])
def test_training_resumes_bit_for_bit_with_a_dense_optimizer(to, name, steps):
    sparse, make = OPTIMIZERS[name]

    def build():
        model = nn.Sequential(nn.Embedding(30, 4, sparse=sparse), *[nn.Linear(4, 2)] * (not sparse))
        return model, make(model.parameters())

    (first, optimizer), (second, fresh) = build(), build()
    with trainer_hooks.attach(first, **to, optimizers=[optimizer]) as stream:
        fit(first, optimizer, range(steps))
        stream.flush()
    assert trainer_hooks.restore(second, **to, optimizers=[fresh]) == steps
    fit(first, optimizer, range(3, 6))
    fit(second, fresh, range(3, 6))
    assert_same_bits(second.state_dict(), first.state_dict())


def test_a_flush_reads_the_model_while_torch_fx_traces_it(to, client):
    class Traced(nn.Linear):
        def forward(self, values):
            stream.flush()
            return values @ self.weight

    with trainer_hooks.attach(model := Traced(2, 2), **to) as stream:
        torch.fx.symbolic_trace(model)
        assert_server_has(client, model.state_dict())


def test_only_rows_that_changed_are_sent_again(to):
    model = nn.Embedding(1000, 4)
    with trainer_hooks.attach(model, **to, interval=600) as stream:
        stream.flush()
        model.weight.data[[3, 999]] *= -1
        stream.flush()
        assert stream.stats().rows_sent == 1002


def test_attaching_during_inference_does_not_spoil_later_training(to, client):
    model = nn.Embedding(30, 4)
    with torch.inference_mode():
        stream = trainer_hooks.attach(model, **to)
    with stream:
        fit(model, optim.SGD(model.parameters()), range(2))
    assert_server_has(client, model.state_dict())


def test_a_row_that_returns_to_its_old_value_is_not_left_stale(to, client):
    model = nn.Embedding(4, 4)
    with trainer_hooks.attach(model, **to, interval=600) as stream:
        stream.flush()
        original = model.weight.detach().clone()
        model.weight.data[0] += 1
        stream._parts[0].read(np.arange(4))  # as a full send does, between two scans
        model.weight.data.copy_(original)
        stream.flush()
        assert stream.stats().rows_sent == 5
        assert_server_has(client, model.state_dict())


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3, dtype=torch.bfloat16)
        self.tied = nn.Linear(3, 5, dtype=torch.bfloat16)
        self.tied.weight = self.table.weight
        self.norm = nn.BatchNorm1d(3)
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.long = nn.Parameter(torch.randn(5000, dtype=torch.float64))
        self.register_buffer("flags", torch.rand(7) > 0.5)
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("scratch", torch.ones(2), persistent=False)


def test_tensors_of_every_shape_and_type_make_the_round_trip(to, client):
    model, other = Odd(), Odd()
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
        model.norm(torch.randn(4, 3))
        model.flags = ~model.flags
        stream.flush()
    assert_server_has(client, model.state_dict())
    trainer_hooks.restore(other, **to)
    assert_same_bits(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_streaming_model_is_an_ordinary_model(to, client, clone):
    model = nn.Sequential(nn.Embedding(30, 4))
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
        expected, twin = copy_of(model.state_dict()), clone(model)
        twin.load_state_dict({"0.weight": torch.zeros(30, 4)})
        assert not twin[0].weight.any()
        fit(twin, optim.SGD(twin.parameters()), range(2))
        assert stream.step == 0
    assert_server_has(client, expected)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (nn.Sequential(nn.Embedding(31, 4), nn.Linear(4, 2)), errors.ConflictError, r"\(31, 4\)"),
        (nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 3)), errors.ConflictError, "'1.bias'"),
        (nn.Sequential(nn.Embedding(30, 4).half()), errors.ConflictError, "float16"),
        (nn.Sequential(nn.Embedding(30, 4), nn.ReLU(), nn.PReLU()), errors.NotFoundError, "'2.we"),
    ],
    ids=["rows", "dense", "type", "missing"],
)
def test_restore_reports_a_mismatch_before_it_touches_the_model(to, model, error, message):
    with trainer_hooks.attach(nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 2)), **to) as stream:
        stream.flush()
    before = copy_of(model.state_dict())
    with pytest.raises(error, match=message):
        trainer_hooks.restore(model, **to)
    assert_same_bits(model.state_dict(), before)


def test_restore_refuses_a_model_that_is_still_changing(to, capsys):
    model, other = nn.Embedding(30, 4), nn.Embedding(30, 4)
    with trainer_hooks.attach(model, **to, every_steps=1) as stream:
        stream.flush()
        fit(model, optim.SGD(model.parameters()), range(2))
        wait_until(lambda: stream.stats().run_step == 2)
        with pytest.raises(errors.NotReadyError, match="accept_unsettled"):
            trainer_hooks.restore(other, **to)
        assert trainer_hooks.restore(other, **to, accept_unsettled=True) == 2
    assert_same_bits(other.state_dict(), model.state_dict())
    assert "100%" in capsys.readouterr().err


def test_restore_refuses_a_model_without_tensors(to):
    with pytest.raises(errors.InvalidInputError, match="nothing to restore"):
        trainer_hooks.restore(nn.ReLU(), **to)


def test_an_optimizer_of_another_model_is_not_left_out_in_silence(to):
    foreign = optim.Adam(nn.Embedding(30, 4).parameters())
    with pytest.warns(UserWarning, match="the Adam in `optimizers` steps none"):
        trainer_hooks.attach(nn.Embedding(30, 4), **to, optimizers=[foreign]).close()


def test_a_resized_table_is_named(to):
    model = nn.Embedding(30, 4)
    stream = trainer_hooks.attach(model, **to)
    stream.flush()
    model.weight = nn.Parameter(torch.zeros(31, 4))
    with pytest.raises(errors.InvalidInputError, match="'weight' changed its shape"):
        stream.close()


@pytest.mark.parametrize("call", ["restore", "memory_report", "ssd_modules"])
def test_a_state_dict_is_no_model(call):
    with pytest.raises(errors.InvalidInputError, match="not OrderedDict"):
        getattr(trainer_hooks, call)(nn.ReLU().state_dict())


def test_restore_insists_on_optimizer_state_that_was_asked_for(to):
    model = nn.Embedding(30, 4)
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
    with pytest.raises(errors.ConflictError, match="momentum_buffer"):
        trainer_hooks.restore(model, **to, optimizers=optim.SGD(model.parameters(), momentum=0.5))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Embedding(3, 4, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(3), "lazy parameter"),
        (lambda: nn.Linear(3, 3, dtype=torch.complex64), "dense=False"),
        (nn.ReLU, "nothing to stream"),
        (dict, "torch.nn.Module"),
    ],
)
def test_what_cannot_be_streamed_is_refused_at_attach(to, model, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        trainer_hooks.attach(model(), **to)


class Notebook(nn.Module):
    """A third party's table with unbounded ids, and its own part."""

    columns, id_range = (0, 1), IdRange()

    def __init__(self, rows):
        super().__init__()
        self.rows, self.dirty = dict(rows), []

    def table_parts(self, binding):
        self.schema = binding.schema("notes", 1, "float32")
        return [self]

    def take_dirty(self):
        dirty, self.dirty = self.dirty, []
        return np.array(dirty, np.int64)

    def ids_from(self, first, limit):
        return np.array(sorted(i for i in self.rows if i >= first)[:limit], np.int64)

    def read(self, ids):
        found = np.isin(ids, list(self.rows))
        rows = np.array([self.rows[i] for i in ids[found]], np.float32).reshape(-1, 1)
        return RowBatch(ids[found], rows, np.zeros(len(rows), np.int64), deleted=ids[~found])

    def write(self, batch):
        self.rows.update(zip(batch.ids.tolist(), batch.rows[:, 0].tolist(), strict=True))

    def clear(self, step):
        self.rows.clear()

    def cache_counts(self):
        return 7, 3


def test_a_module_with_parts_of_its_own_is_streamed_verified_and_restored(to, client):
    model = nn.ModuleDict({"book": Notebook({-(2**63): 1, 5: 2, 6: 3}), "top": nn.Linear(1, 1)})
    book = model["book"]
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
        del book.rows[5], book.rows[6]
        book.rows[2**63 - 1] = 4
        book.dirty += [5, 2**63 - 1]
        assert stream.verify().differing["book.notes"].tolist() == [6]
        assert stream.verify(repair=True).ok
        assert (stream.stats().cache_hits, stream.stats().cache_misses) == (7, 3)
    other = nn.ModuleDict({"book": Notebook({99: 9}), "top": nn.Linear(1, 1)})
    trainer_hooks.restore(other, **to)
    assert other["book"].rows == {-(2**63): 1, 2**63 - 1: 4}


def test_install_all_streams_a_model_that_has_no_flag(to, client):
    install_all(**to)
    try:
        model = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Embedding(9, 4))
        model[1](torch.tensor([3])).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with trainer_hooks.attach(model) as stream:
            assert stream.step == 1
    finally:
        uninstall()
    assert "forward" not in vars(model[1])
    assert_server_has(client, model.state_dict())


def test_streaming_goes_on_while_training_is_halfway_through_an_import(to, client, monkeypatch):
    model = nn.Linear(2, 1)
    with trainer_hooks.attach(model, **to) as stream:
        monkeypatch.setitem(sys.modules, "torch.distributed.tensor", ModuleType("still empty"))
        stream.flush()
    assert_server_has(client, model.state_dict())
