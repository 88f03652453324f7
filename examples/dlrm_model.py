"""The model that dlrm_train.py trains and dlrm_serve.py serves: TorchRec's own DLRM for Criteo."""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from trainer_hooks.criteo import TABLE_ROWS

DENSE_FEATURES = 13
FEATURES = [f"cat_{i}" for i in range(26)]
FULL_ROWS = list(TABLE_ROWS)
SMALL_ROWS = [min(rows, 10_000) for rows in FULL_ROWS]
DIM = 64


def build_dlrm(rows: list[int] = SMALL_ROWS) -> DLRM:
    """The tables are on the meta device, so they take no memory until they are sharded."""
    tables = [
        EmbeddingBagConfig(
            name=f"t_{feature}", embedding_dim=DIM, num_embeddings=count, feature_names=[feature]
        )
        for feature, count in zip(FEATURES, rows, strict=True)
    ]
    return DLRM(
        EmbeddingBagCollection(tables, device=torch.device("meta")),
        dense_in_features=DENSE_FEATURES,
        dense_arch_layer_sizes=[512, 256, DIM],
        over_arch_layer_sizes=[512, 512, 256, 1],
    )


def sparse_features(ids: torch.Tensor, rows: list[int] = SMALL_ROWS) -> KeyedJaggedTensor:
    """From hashed ids of shape (samples, 26), one id a feature, folded into each table's rows."""
    values = (ids % torch.tensor(rows)).T.flatten()
    lengths = torch.ones(len(values), dtype=torch.int32)
    return KeyedJaggedTensor(FEATURES, values, lengths=lengths)
