"""A bare FBGEMM TBE on the CPU."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation

from tests.support.state_dicts import assert_same_bits, stored_tensor


def make_tbe(shapes=((20, 4), (9, 8)), **options):
    specs = [(*shape, EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for shape in shapes]
    tbe = ops.SplitTableBatchedEmbeddingBagsCodegen(specs, **{"learning_rate": 0.5, **options})
    tbe.init_embedding_weights_uniform(-1, 1)
    return tbe


def fit(tbe, *features, dtype=torch.int64):
    indices = torch.tensor(features, dtype=dtype).flatten()
    tbe(indices, torch.arange(len(indices) + 1)).sum().backward()


def assert_exact(client, tbe):
    stored = {t: stored_tensor(client, table) for t, table in enumerate(client.tables())}
    assert_same_bits(stored, dict(enumerate(tbe.split_embedding_weights())))
