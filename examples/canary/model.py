"""A small click model and its data, which the trainer, the canary and production share."""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from trainer_hooks.criteo import Clicks, generate_clicks

FEATURES, ROWS, DIM = 26, 2000, 8


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ids = nn.EmbeddingBag(FEATURES * ROWS, DIM, mode="sum", sparse=True)
        self.top = nn.Linear(DIM + 13, 1)
        nn.init.normal_(self.ids.weight, std=0.01)

    def forward(self, clicks: Clicks) -> torch.Tensor:
        """The log loss of a batch."""
        pooled = self.ids(torch.tensor(clicks.ids).T + ROWS * torch.arange(FEATURES))
        logits = self.top(torch.cat((pooled, torch.tensor(clicks.dense)), dim=1))
        return binary_cross_entropy_with_logits(logits.flatten(), torch.tensor(clicks.labels))


def batch(seed: int, size: int) -> Clicks:
    return next(generate_clicks(size, seed=seed, table_rows=[ROWS] * FEATURES))


HELD_OUT = batch(seed=0, size=8192)  # the trainer's seeds are its steps, from 1
