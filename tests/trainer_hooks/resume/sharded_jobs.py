"""Training jobs on several ranks, or with TorchRec. `tests.support.resuming` says how they run."""

import tempfile
from itertools import islice

import torch
import torch.distributed as dist
import torchrec.optim
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim import clipping, keyed, semi_sync, warmup
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

import trainer_hooks
from tests.support import pipelines, recsys
from tests.trainer_hooks.resume.plain_jobs import ROWS, adam_for, fit, loss_of, net

STAGES = [warmup.WarmupStage(max_iters=6, value=0.1), warmup.WarmupStage(max_iters=20, value=0.5)]


def keyed_adam(parameters):
    return keyed.KeyedOptimizerWrapper(dict(parameters), lambda each: optim.Adam(each, 0.05))


def sharded(sharding="row_wise", kernel="fused", fused_params=recsys.ROWWISE_ADAGRAD):
    model = recsys.shard(recsys.Model(), sharding, kernel, fused_params)
    dense = keyed_adam(in_backward_optimizer_filter(model.named_parameters()))
    return model, keyed.CombinedOptimizer([model.fused_optimizer, dense])


def train(run, model, optimizer, after=lambda: None, **options):
    for step in run.steps(model, **options):
        optimizer.zero_grad()
        model(recsys.batch(step)).backward()
        optimizer.step()
        after()


def in_backward(kind, run):
    model = recsys.Model()
    apply_optimizer_in_backward(kind, model.sparse.parameters(), {"lr": 0.1})
    model = recsys.shard(model, "table_wise")
    train(run, model, recsys.dense_optimizer(model))


def rowwise_adagrad_with_an_idle_table(run):
    model = nn.ModuleList([nn.Embedding(ROWS, 4), nn.Embedding(ROWS, 4)])
    adagrad = torchrec.optim.RowWiseAdagrad(model.parameters(), lr=0.05)
    for step in run.steps(model, optimizers=[adagrad]):
        fit(model[step > 11], adagrad)


def warm_up_of_a_plain_model(run):
    model = net()
    optimizer = warmup.WarmupOptimizer(keyed_adam(model.named_parameters()), STAGES)
    for _ in run.steps(model, optimizers=[optimizer]):
        fit(model, optimizer)


def warm_up_and_clipping(run):
    model, combined = sharded()
    clipped = clipping.GradientClippingOptimizer(combined, clipping.GradientClipping.NORM)
    train(run, model, warmup.WarmupOptimizer(clipped, STAGES))


class Outer(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def global_step(self, *_):
        for parameter in self.param_groups[0]["params"]:
            anchor = self.state[parameter].setdefault("anchor", parameter.detach().clone())
            parameter.copy_(anchor.lerp_(parameter, 0.5))


def semi_synchronous(run):
    model = net()
    outer = keyed.KeyedOptimizerWrapper(dict(model.named_parameters()), Outer)
    inner = keyed_adam(model.named_parameters())
    optimizer = semi_sync.SemisyncOptimizer(model.parameters(), inner, outer, num_local_steps=3)
    for _ in run.steps(model, optimizers=[optimizer]):
        fit(model, optimizer)


def scheduled_fused_rates(run):
    model, optimizer = sharded("column_wise")
    decay = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(run, model, optimizer, decay.step, optimizers=[optimizer], stateful={"decay": decay})


def dense_kernel_and_data_parallel(run):
    model, optimizer = sharded({"a": "table_wise", "b": "data_parallel"}, "dense", None)
    train(run, model, optimizer, optimizers=[optimizer])


def only_one_table_flagged(run):
    flags = recsys.FLAG | {"res_enabled_tables": "a"}
    model, optimizer = sharded(fused_params=recsys.ROWWISE_ADAGRAD | flags)
    train(run, model, optimizer, optimizers=[optimizer])


def counter_based_decay_with_evaluations(run):
    model = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, 8, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        weight_decay=0.5,
        weight_decay_mode=ops.WeightDecayMode.COUNTER,
        counter_based_regularization=ops.CounterBasedRegularizationDefinition(
            ops.CounterWeightDecayMode.DECOUPLE, counter_halflife=5, max_counter_update_freq=5
        ),
    )
    for _ in run.steps(model):
        loss_of(lambda ids: model(ids, torch.arange(9))).backward()
        with torch.no_grad():
            model(torch.arange(2), torch.arange(3))
    return {"rows": model.split_embedding_weights()[0], "iter": model.iter_cpu}


def ssd_tables(run):
    table = trainer_hooks.SSDTable("a", 4, 12, admit_after=2, expire_steps=5)
    with (
        tempfile.TemporaryDirectory(dir=run.folder) as folder,
        trainer_hooks.SSDEmbeddingBags(
            [table], folder, optimizer="adagrad", expire_every=3
        ) as bags,
    ):
        for _ in run.steps(bags):
            loss_of(lambda ids: bags(ids % 20, torch.arange(9))).backward()
        with torch.no_grad():
            return {"rows": bags(torch.arange(10), torch.arange(11))}


def own_buffers_under_ddp(run):
    model = net().append(nn.BatchNorm1d(3))
    model.register_buffer("queue", torch.zeros(100_000, 3))
    model.register_buffer("constant", torch.ones(300_000))
    ddp = DistributedDataParallel(model, broadcast_buffers=False)
    for _ in run.steps(ddp, optimizers=[adam := adam_for(model)]):
        adam.zero_grad()
        rows = ddp(torch.randint(ROWS, (8,)))
        (rows @ model.queue[:24].clone().T).logsumexp(1).mean().backward()
        adam.step()
        model.queue[:24] = torch.cat([rows.detach(), model.queue[:16]])


def ddp_accumulation_without_sync(run):
    model = DistributedDataParallel(net())
    for step in run.steps(model, optimizers=[adam := adam_for(model)]):
        if step % 3 < 2:
            with model.no_sync():
                loss_of(model).backward()
        else:
            loss_of(model).backward()
            adam.step()
            adam.zero_grad()


def zero_redundancy(run):
    model = DistributedDataParallel(net())
    zero = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.05)
    decay = optim.lr_scheduler.ExponentialLR(zero, 0.9)
    for _ in run.steps(model, optimizers=[zero]):
        fit(model, zero)
        decay.step()


def fsdp_with_a_later_group(run):
    model = fully_shard(net(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    adam = optim.Adam(model[0].parameters(), lr=0.05)
    for step in run.steps(model, optimizers=[adam]):
        if step == 2:
            adam.add_param_group({"params": model[2].parameters()})
        model.zero_grad()
        fit(model, adam)


def wide_dense_layers(run):
    model = recsys.Model()
    model.top = nn.Sequential(nn.Linear(recsys.DIM, 300), nn.Linear(300, 30))
    model.unused = nn.Linear(2, 2)
    model = recsys.shard(model, {"a": "table_wise", "b": "data_parallel"})
    train(run, model, recsys.dense_optimizer(model, optim.Adam))


def wide_net(sparse=False):
    """On three ranks, the order of a sum depends on where a gradient lies in DDP's buckets."""
    return net(sparse).extend([nn.BatchNorm1d(3), nn.Linear(3, 300), nn.Linear(300, 30)])


def ddp_with_evaluations(run):
    model = DistributedDataParallel(wide_net(sparse=True), bucket_cap_mb=0.02)
    for _ in run.steps(model, optimizers=[sgd := optim.SGD(model.parameters(), lr=0.01)]):
        fit(model, sgd)
        with torch.no_grad():
            model(torch.arange(4))


def metrics(run):
    """One in the model, and those given as `stateful`, whose windows slide after the resumption."""
    from torchmetrics import CatMetric, MeanSquaredError, MetricCollection
    from torchrec.metrics.auc import AUCMetric
    from torchrec.metrics.metrics_config import DefaultTaskInfo
    from torchrec.metrics.ne import NEMetric

    model = torch.nn.ModuleDict({"net": net(), "losses": CatMetric()})
    errors = MetricCollection({"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False)})
    ne, auc = (kind(1, 0, 8, [DefaultTaskInfo], window_size=80) for kind in (NEMetric, AUCMetric))
    adam = adam_for(model)
    for _ in run.steps(model, stateful={"errors": errors, "ne": ne, "auc": auc}):
        fit(model.net, adam)
        scores, labels, task = torch.rand(8), torch.rand(8).round(), DefaultTaskInfo.name
        model.losses.update(scores.mean())
        errors.update(scores, labels)
        for each in ne, auc:
            each.update(predictions={task: scores}, labels={task: labels}, weights=None)
    return {"losses": model.losses.compute(), **errors.compute(), **ne.compute(), **auc.compute()}


def pipeline(run):
    model = pipelines.build(torch.device("cpu"))
    batches = trainer_hooks.Batches(list(islice(pipelines.batches(), 5)), ahead=2)
    adam = recsys.dense_optimizer(model, optim.Adam)
    pipeline = TrainPipelineSparseDist(model, adam, torch.device("cpu"))
    for _ in run.steps(model, stateful={"data": batches}):
        pipeline.progress(batches)
