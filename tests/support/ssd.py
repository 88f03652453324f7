"""Batches and in-memory references for the tests of SSD-backed tables."""

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

EDGE_IDS = [-(2**63), -1, 0, 2**31, 5, 2**32 + 5, 2**63 - 1]
VOCABULARY = np.sort(
    np.concatenate((EDGE_IDS, np.random.default_rng(0).integers(-(2**63), 2**63, 193)))
)
"""The ids that batches use. An in-memory table keeps each at its position here."""

OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


def draw(seed, features, bags=6):
    """Positions in the vocabulary, and the offsets of bags of up to three."""
    random = np.random.default_rng(seed)
    offsets = np.cumsum([0, *random.integers(0, 4, features * bags)])
    skewed = (random.random(offsets[-1]) ** 2 * len(VOCABULARY)).astype(np.int64)
    return torch.from_numpy(skewed), torch.from_numpy(offsets)


def ids_at(positions):
    return torch.from_numpy(VOCABULARY)[positions]


def in_memory(tables, optimizer="sgd", pooling_mode="sum", float16=False, **options):
    """A plain TBE that starts with the same rows."""
    tbe = SplitTableBatchedEmbeddingBagsCodegen(
        [(len(VOCABULARY), t.dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for t in tables],
        optimizer=OPTIMIZERS[optimizer],
        pooling_mode=PoolingMode[pooling_mode.upper()],
        weights_precision=SparseType.FP16 if float16 else SparseType.FP32,
        **options,
    )
    for table, weights in zip(tables, tbe.split_embedding_weights(), strict=True):
        weights.copy_(torch.from_numpy(table.initial_rows(VOCABULARY)))
    return tbe


def loss_of(output):
    return (output * torch.linspace(-1, 2, output.numel()).view_as(output)).sin().sum()


def train(bags, steps, features=None):
    """Each of `steps` is the seed of a batch."""
    for seed in steps:
        positions, offsets = draw(seed, features or len(bags.tables))
        loss_of(bags(ids_at(positions), offsets)).backward()


def touch(bags, ids):
    """One step of a module with one table, with a bag for each id."""
    output = bags(torch.tensor(ids), torch.arange(len(ids) + 1))
    output.sum().backward()
    return output.detach()


def as_dict(batches):
    """From each id to the bytes of its row and of its optimizer state."""
    return {
        int(row_id): (batch.rows[i].tobytes(), *(v[i].tobytes() for v in batch.state.values()))
        for batch in batches
        for i, row_id in enumerate(batch.ids)
    }


def contents(bags):
    return {table.name: as_dict(bags.scan(table.name)) for table in bags.tables}


def on_server(client, state=False):
    return {table.name: as_dict(client.scan(table.name, state=state)) for table in client.tables()}
