"""The model that dlrm_train.py trains and dlrm_serve.py serves: TorchRec's own DLRM for Criteo."""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

DENSE_FEATURES = 13
FEATURES = [f"cat_{i}" for i in range(26)]
FULL_ROWS = [
    45833188, 36746, 17245, 7413, 20243, 3, 7114, 1441, 62, 29275261, 1572176, 345138, 10,
    2209, 11267, 128, 4, 974, 14, 48937457, 11316796, 40094537, 452104, 12606, 104, 35,
]  # fmt: skip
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
