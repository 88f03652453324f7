"""Builds TorchRec inference models as a serving team would, and says what they should predict."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, quant
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.inference.modules import quantize_embeddings
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from ps_client import TableSchema
from ps_core.arrays import as_array

ROWS = {"user": 301, "item": 57, "tiny": 5}
DIM = 16
COLLECTION = "sparse_arch.embedding_bag_collection"
CPU = torch.device("cpu")


def table_name(short):
    return f"{COLLECTION}.embedding_bags.{short}"


def configs(rows=ROWS, dim=DIM):
    return [
        EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=count, feature_names=[name])
        for name, count in rows.items()
    ]


def dlrm(device="cpu", rows=ROWS, dim=DIM, collection=None):
    collection = collection or EmbeddingBagCollection(
        configs(rows, dim), device=torch.device(device)
    )
    return DLRM(collection, 13, [8, dim], [8, 1])


def position_weighted():
    bags = EmbeddingBagCollection(configs(), is_weighted=True)
    positions = PositionWeightedModuleCollection(dict.fromkeys(ROWS, 4))
    for weights in positions.parameters():
        torch.nn.init.normal_(weights)
    return torch.nn.Sequential(
        torch.nn.Sequential(FeatureProcessedEmbeddingBagCollection(bags, positions))
    )


def bags_of_four():
    return KeyedJaggedTensor(list(ROWS), torch.arange(24) % 5, lengths=torch.full((6,), 4))


def quantized(model, dtype=torch.qint8, **options):
    return quantize_embeddings(model, dtype, inplace=True, **options)


def sharded(dtype=torch.qint8, sharding="table_wise", rows=ROWS):
    """Built on the meta device, quantized, and spread over two local ranks."""
    model = dlrm("meta", rows)
    if sharding != "table_wise":
        collection = model.get_submodule(COLLECTION)
        quant.embedding_modules.quant_prep_enable_quant_state_dict_split_scale_bias(collection)
    sharder = QuantEmbeddingBagCollectionSharder()
    return on_two_ranks(quantized(model, dtype), sharder, sharding, every_row(rows), rows)


def on_two_ranks(model, sharder, sharding, batch, rows=ROWS):
    set_propogate_device(True)
    try:
        model = DistributedModelParallel(
            model,
            env=ShardingEnv.from_local(world_size=2, rank=0),
            device=CPU,
            plan=_plan(model, sharder, sharding, rows),
            sharders=[sharder],
            init_data_parallel=False,
        )
        model(*batch)  # the first call builds the input distribution, by that setting
        return model
    finally:
        set_propogate_device(False)


def _plan(model, sharder, sharding, rows):
    if sharding == "row_wise":  # which the planner does not offer on CPU
        cuts = dict.fromkeys(rows, row_wise())
        collection = model.get_submodule(COLLECTION)
        plan = construct_module_sharding_plan(collection, cuts, sharder, 2, 2, "cpu")
        return ShardingPlan({COLLECTION: plan})
    only = ParameterConstraints([sharding], ["quant"], min_partition=DIM // 2)
    topology = Topology(world_size=2, compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, constraints=dict.fromkeys(rows, only))
    return planner.plan(model, [sharder])


def freshly_quantized(state_dict, dtype=torch.qint8, rows=ROWS, **options):
    model = dlrm(rows=rows)
    model.load_state_dict(state_dict)
    return quantized(model, dtype, **options)


def every_row(rows=ROWS):
    """A batch that reads each row of each table."""
    count = max(rows.values())
    values = torch.cat([torch.arange(count) % size for size in rows.values()])
    lengths = torch.ones(len(values), dtype=torch.int32)
    dense = torch.rand(count, 13, generator=torch.Generator().manual_seed(0))
    return dense, KeyedJaggedTensor(list(rows), values, lengths=lengths)


def outputs(model, rows=ROWS):
    """The embeddings too, as a dead ReLU could hide a wrong row from the predictions."""
    dense, sparse = every_row(rows)
    inner = model.module if isinstance(model, DistributedModelParallel) else model
    with torch.no_grad():
        return torch.cat((model(dense, sparse), inner.sparse_arch(sparse).flatten(1)), dim=1)


def publish(writer, state_dict, step, prefix=""):
    """Send a whole model, described as `trainer_hooks` would, and flush."""
    for key, tensor in state_dict.items():
        key, values = prefix + key, as_array(tensor)
        if ".embedding_bags." in key or ".embeddings." in key:
            name = key.removesuffix(".weight")
            schema = TableSchema(name, values.shape[1], values.dtype, len(values), state_key=key)
        else:
            schema = TableSchema.for_tensor(
                key, values.shape, values.dtype, kind="parameter", state_key=key
            )
        writer.declare(schema)
        writer.put(schema.name, np.arange(schema.num_rows), schema.to_rows(values), step)
    writer.flush()


def change_rows(writer, state_dict, step, count=20, deletes=0):
    """Change and delete some rows of each table, here and on the server. A deleted row is zeros."""
    rng = np.random.default_rng(step)
    for short in ROWS:
        weight = state_dict[table_name(short) + ".weight"].numpy()
        ids = rng.permutation(len(weight))
        gone, ids = ids[:deletes], ids[deletes : deletes + count]
        weight[ids], weight[gone] = rng.standard_normal((len(ids), DIM)), 0
        writer.put(table_name(short), ids, weight[ids], step)
        writer.delete(table_name(short), gone, step)
    writer.flush()
