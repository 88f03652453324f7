"""Models that are compiled, traced, scripted or exported, before `follow` or after it."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model
from torchrec.quant.embedding_modules import quant_prep_enable_register_tbes

import trainer_hooks
from ps_client import errors
from tests.support import inference
from tests.support.followers import follow
from tests.support.inference import dlrm, every_row, freshly_quantized, publish, quantized

pytestmark = [pytest.mark.torchrec, pytest.mark.filterwarnings("ignore::UserWarning")]

IDS = torch.arange(10)
TBE = "IntNBitTableBatchedEmbeddingBagsCodegen"


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(10, 4)
        self.top = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))

    def forward(self, ids):
        return self.top(self.items(ids)) * torch.tensor(2)


def compiled(model, backend="eager"):
    return torch.compile(model, backend=backend, fullgraph=True)


def in_place(model):
    model.compile(backend="eager", fullgraph=True)
    return model


def in_part(model):
    model.top = compiled(model.top)
    return model


def saved_and_loaded(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


CONVERSIONS = {
    "compile": compiled,
    "compile in place": in_place,
    "compile a part": in_part,
    "fx": torch.fx.symbolic_trace,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, IDS),
    "export": lambda model: torch.export.export(model, (IDS,)).module(),
    "strict export": lambda model: torch.export.export(model, (IDS,), strict=True).module(),
}


@pytest.fixture(autouse=True)
def no_graphs_of_other_tests():
    torch.compiler.reset()


def check_two_steps(replica, writer, predict, first=1):
    for step in (first, first + 1):
        publish(writer, (source := Ranker()).state_dict(), step)
        replica.wait_for_step(step)
        torch.testing.assert_close(predict(IDS), source(IDS))


@pytest.mark.parametrize("how", [*CONVERSIONS, "load"])
def test_a_converted_model_follows(client, writer, how):
    model = CONVERSIONS.get(how, saved_and_loaded)(Ranker())
    model(IDS)
    with follow(model, client) as replica:
        check_two_steps(replica, writer, model)
        assert not replica.stats().errors
    model(IDS)


@pytest.mark.parametrize("how", CONVERSIONS)
def test_a_followed_model_converts_and_shares_its_updates(client, writer, how):
    model = Ranker()
    with follow(model, client) as replica:
        converted = CONVERSIONS[how](model)
        check_two_steps(replica, writer, converted)


def test_a_replica_goes_on_while_an_export_has_put_fakes_in_the_model(client, writer):
    model, source = Ranker(), Ranker()
    with follow(model, client) as replica:
        real = model.items.weight
        model.items._parameters["weight"] = FakeTensorMode().from_tensor(real)
        publish(writer, source.state_dict(), 1)
        replica.wait_for_step(1)
        model.items._parameters["weight"] = real
        assert torch.equal(model(IDS), source(IDS))
        assert not replica.stats().errors


class Scaled(Ranker):
    def __init__(self):
        super().__init__()
        self.register_buffer("variance", torch.rand(1) + 1)

    def forward(self, ids):
        return super().forward(ids) / self.variance.sqrt()


def test_a_constant_that_tracing_made_from_a_buffer_is_refused(client):
    with pytest.raises(errors.InvalidInputError, match="proxy_buffer_attributes"):
        follow(torch.fx.symbolic_trace(Scaled()), client)


def test_a_trace_that_reads_its_buffers_follows_them(client, writer):
    tracer, source = torch.fx.Tracer(), Scaled()
    tracer.proxy_buffer_attributes = True
    model = torch.fx.GraphModule(eager := Scaled(), tracer.trace(eager))
    publish(writer, source.state_dict(), 1)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
        assert torch.equal(model(IDS), source(IDS))


class Shifted(Ranker):
    """`use` says how it reads its integer buffer."""

    def __init__(self, use, shift=1):
        super().__init__()
        self.use, self.norm = use, nn.BatchNorm1d(1).eval()
        self.register_buffer("shift", torch.tensor([shift]))

    def forward(self, ids):
        return self.norm(super().forward(self.use(ids, self.shift) % 10))


USES = {
    "a constant": lambda ids, shift: ids + shift * 3,
    "a number": lambda ids, shift: ids + int(shift),
    "a constant and itself": lambda ids, shift: ids * shift + shift * 3,
}


def stream_once(model, client):
    with trainer_hooks.attach(model, client.address, model_name=client.model) as stream:
        stream.flush()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("then", [lambda model: model, torch.jit.script], ids=["fx", "scripted"])
def test_a_trace_that_froze_an_integer_buffer_is_refused(client, use, then):
    stream_once(Shifted(USES[use]), client)
    with pytest.raises(errors.ConflictError, match=r"'shift'.*proxy_buffer_attributes"):
        follow(then(torch.fx.symbolic_trace(Shifted(USES[use]))), client)


class Offset(nn.Module):
    """Tracing turns its buffer into a Python number, and leaves no constant tensor."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(10, 4)
        self.register_buffer("shift", torch.tensor([1]))

    def forward(self, ids):
        return self.items((ids + int(self.shift)) % 10)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", ["fx", "trace"])
@pytest.mark.parametrize("then", [torch.jit.script, saved_and_loaded])
def test_a_scripted_trace_that_made_a_number_of_a_buffer_is_refused(client, trace, then):
    stream_once(Offset(), client)
    with pytest.raises(errors.ConflictError, match=r"'shift'.*frozen its value"):
        follow(then(CONVERSIONS[trace](Offset())), client)


def test_a_part_that_is_traced_after_follow_is_checked_for_frozen_buffers(client):
    stream_once(nn.Sequential(Offset()), client)
    with follow(model := nn.Sequential(Offset()), client) as replica:
        replica.wait_until_ready(60)
        model[0] = torch.fx.symbolic_trace(Offset())
        with pytest.raises(errors.ConflictError, match=r"'0\.shift'.*frozen its value"):
            replica.wait_until_ready(60)


def test_a_scripted_model_may_have_a_buffer_that_it_does_not_read(client):
    source, model = Ranker(), Ranker()
    for each in (source, model):
        each.register_buffer("steps", torch.tensor(0))
    stream_once(source, client)
    with follow(model := saved_and_loaded(model), client) as replica:
        replica.wait_until_ready(60)
        assert torch.equal(model(IDS), source(IDS))


@pytest.mark.parametrize("how", ["fx", "export", "trace"])
def test_a_conversion_that_reads_its_integer_buffer_follows_it(client, how):
    tracer, eager, source = torch.fx.Tracer(), *(Shifted(USES["a constant"], n) for n in (1, 2))
    tracer.proxy_buffer_attributes = True
    if how == "fx":
        model, exclude = torch.fx.GraphModule(eager, tracer.trace(eager)), ["_tensor_constant0"]
    else:
        model, exclude = CONVERSIONS[how](eager), []
    stream_once(source, client)
    with follow(model, client, exclude=exclude) as replica:
        replica.wait_until_ready(60)
        assert torch.equal(model(IDS), source(IDS))


def test_torchrecs_own_constants_are_not_taken_for_a_frozen_buffer(client):
    class Calibrated(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.model = dlrm()
            self.register_buffer("scale", torch.tensor(scale))

        def forward(self, dense, sparse):
            return self.model(dense, sparse) * self.scale

    stream_once(source := Calibrated(2), client)
    with follow(model := symbolic_trace(Calibrated(1)), client) as replica:
        replica.wait_until_ready(60)
        assert torch.equal(model(*every_row()), source(*every_row()))


@pytest.mark.parametrize("build", [Ranker, lambda: nn.Sequential(nn.Embedding(10, 2), nn.ReLU())])
@pytest.mark.parametrize("first", ["compile", "follow"])
def test_a_compiled_model_is_one_graph_that_holds_updates_off(client, build, first):
    held = []

    def backend(graph, _):
        def run(*inputs):
            held.append(replica._gate.held)
            return graph(*inputs)

        return run

    model = compiled(build(), backend) if first == "compile" else build()
    with follow(model, client) as replica:
        (model if first == "compile" else compiled(model, backend))(IDS)
    assert held == [True]


def test_one_graph_around_a_followed_model_must_be_paused(client):
    model = Ranker()
    predict = compiled(lambda ids: model(ids).sigmoid())
    with follow(model, client) as replica:
        with replica.paused():
            assert torch.equal(predict(IDS), model(IDS).sigmoid())
        with pytest.raises(Exception, match=r"inside `with replica.paused"):
            predict(IDS)


def test_the_trainer_and_the_replica_may_compile_different_parts(client):
    trained, served = in_part(Ranker()), Ranker()
    served.items = compiled(served.items)
    with trainer_hooks.attach(trained, client.address, model_name=client.model) as stream:
        stream.flush()
    with follow(served, client) as replica:
        replica.wait_until_ready(60)
        assert torch.equal(served(IDS), trained(IDS))


@pytest.mark.parametrize("how", ["eager", "fx", "compile", "script"])
def test_a_copy_of_a_followed_model_stands_alone(client, writer, how):
    model = CONVERSIONS.get(how, lambda eager: eager)(Ranker())
    with follow(model, client) as replica:
        (torch.jit.save if how == "script" else torch.save)(model, file := io.BytesIO())
        twin, before = copy.deepcopy(model), model(IDS)
        check_two_steps(replica, writer, model)
    assert b"serving_hooks.replica" not in file.getvalue()
    assert torch.equal(twin(IDS), before)
    if how == "fx":
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(IDS), before)


@pytest.mark.parametrize("script", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torchrecs_own_traced_and_scripted_int8_model_follows(client, writer, script):
    state, model = dlrm().state_dict(), dlrm()
    quant_prep_enable_register_tbes(model, [EmbeddingBagCollection])
    model = symbolic_trace(quantized(model), leaf_modules=[TBE])
    model = torch.jit.script(model) if script else model
    publish(writer, state, 1)
    with follow(model, client) as replica:
        inference.change_rows(writer, state, 2, deletes=2)
        replica.wait_for_step(2)
        torch.testing.assert_close(model(*every_row()), freshly_quantized(state)(*every_row()))


class OfTensors(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, dense, values, lengths):
        return self.model(dense, KeyedJaggedTensor(list(inference.ROWS), values, lengths=lengths))


@pytest.mark.slow
def test_an_exported_int8_model_is_refused_and_served_through_its_eager_one(client, writer):
    dense, sparse = every_row()
    inputs = dense, sparse.values(), sparse.lengths()
    state, eager = dlrm().state_dict(), OfTensors(quantized(dlrm()))
    exported = torch.export.export(eager, inputs).module()
    publish(writer, state, 1)
    with pytest.raises(errors.InvalidInputError, match="layout was lost"):
        follow(exported, client)
    with follow(eager, client) as replica:
        replica.wait_for_step(1)
        with replica.paused():
            assert torch.equal(exported(*inputs), freshly_quantized(state)(dense, sparse))


@pytest.mark.slow
@pytest.mark.thorough
def test_aot_inductor_is_refused_and_served_through_the_eager_models_tensors(
    client, writer, tmp_path
):
    model = Ranker()
    with follow(model, client) as replica:
        with replica.paused():
            package = torch._inductor.aoti_compile_and_package(
                torch.export.export(model, (IDS,)),
                package_path=str(tmp_path / "model.pt2"),
                inductor_configs={"always_keep_tensor_constants": True, "freezing": False},
            )
        aoti = torch._inductor.aoti_load_package(package)
        with pytest.raises(errors.InvalidInputError, match="user_managed=True"):
            follow(aoti, client)
        tensors = model.state_dict()
        aoti.load_constants(tensors, check_full_update=False, user_managed=True)

        def predict(ids):
            with replica.paused():
                return aoti(ids)

        check_two_steps(replica, writer, predict)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.export.export(Ranker(), (IDS,)), r"follow and call its \.module\(\)"),
        (lambda: torch.jit.freeze(torch.jit.script(Ranker().eval())), r"torch\.jit\.freeze"),
        (lambda: symbolic_trace(quantized(dlrm()), leaf_modules=[TBE]), "TBEs registered"),
    ],
)
def test_a_model_whose_tensors_are_out_of_reach_is_refused_by_name(client, build, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        follow(build(), client)


def test_inductors_freezing_is_refused(client):
    with torch._inductor.config.patch(freezing=True):
        with pytest.raises(errors.InvalidInputError, match="freezing"):
            follow(torch.compile(Ranker()), client)


@pytest.mark.parametrize("build", [Ranker, lambda: nn.Embedding(10, 4)], ids=["nested", "bare"])
@pytest.mark.parametrize("first", ["compile", "follow"])
def test_freezing_that_is_turned_on_after_follow_is_refused(client, build, first):
    model = compiled(build()) if first == "compile" else build()
    with follow(model, client), torch.no_grad():
        predict = model if first == "compile" else compiled(model)
        with torch._inductor.config.patch(freezing=True):
            with pytest.raises(Exception, match="serves its own copy of the weights"):
                predict(IDS)


def test_freezing_is_refused_in_a_graph_around_a_followed_model(client):
    with follow(model := Ranker(), client) as replica, replica.paused():
        with torch._inductor.config.patch(freezing=True):
            with pytest.raises(Exception, match="serves its own copy of the weights"):
                compiled(lambda ids: model(ids).sigmoid())(IDS)


def test_freezing_is_refused_before_a_later_graph_of_a_warm_model_is_compiled_again(client):
    class InTwoGraphs(nn.Linear):
        def forward(self, values):
            torch._dynamo.graph_break()
            return values @ (self.weight * 2)

    with follow(model := torch.compile(InTwoGraphs(2, 2), backend="eager"), client):
        model(torch.ones(2))
        with torch._inductor.config.patch(freezing=True):
            with pytest.raises(Exception, match="serves its own copy of the weights"):
                model(torch.ones(2))


@pytest.mark.slow
def test_freezing_as_an_option_of_a_later_compilation_is_refused(client):
    with follow(model := Ranker(), client), torch.no_grad():
        with pytest.raises(Exception, match="serves its own copy of the weights"):
            torch.compile(model, options={"freezing": True})(IDS)


@pytest.mark.slow
def test_freezing_as_an_option_of_one_compilation_is_refused(client):
    (in_place := Ranker()).top.compile(options={"freezing": True})
    for model in (torch.compile(Ranker(), options={"freezing": True}), in_place):
        with pytest.raises(errors.InvalidInputError, match="freezing"):
            follow(model, client)


def test_a_traced_collection_with_feature_processors_follows(client, writer):
    source, batch = inference.position_weighted(), inference.bags_of_four()
    model = symbolic_trace(
        quantize_inference_model(inference.position_weighted()), leaf_modules=[TBE]
    )
    publish(writer, source.state_dict(), 1)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
    assert torch.equal(model(batch).values(), quantize_inference_model(source)(batch).values())
