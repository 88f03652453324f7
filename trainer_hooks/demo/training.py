"""The demo's model, its training loop, and the comparison at the end."""

import time
from collections.abc import Iterator
from itertools import chain, pairwise, repeat
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

from ps_client import Client
from trainer_hooks.criteo import (
    DENSE_FEATURES,
    SPARSE_FEATURES,
    Clicks,
    generate_clicks,
    read_clicks,
)
from trainer_hooks.ssd.bags import SSDEmbeddingBags
from trainer_hooks.ssd.table import SSDTable

_BATCH = 256
_CACHE_ROWS = 2 * _BATCH  # so small that the large tables evict in every step
_DIM = 16
_STEPS = 100
_REPORTS = 10


class _DLRM(nn.Module):
    """Dense layers, the dot products of all pairs of feature vectors, and more dense layers."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs = torch.triu_indices(SPARSE_FEATURES + 1, SPARSE_FEATURES + 1, offset=1)
        self.bottom = _layers(DENSE_FEATURES, 64, _DIM)
        self.top = _layers((SPARSE_FEATURES + 1) * _DIM + self._pairs.shape[1], 64, 1)

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        vectors = torch.cat((self.bottom(dense), embedded), dim=1)
        square = vectors.unflatten(1, (-1, _DIM))
        products = (square @ square.mT)[:, self._pairs[0], self._pairs[1]]
        logits: torch.Tensor = self.top(torch.cat((vectors, products), dim=1))
        return logits.squeeze(1)


def _layers(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def open_batches(data: Path | None, steps: int | None) -> tuple[Iterator[Clicks], int | None]:
    """The batches, and how many to take. A file that is wrong from its start raises now."""
    if data is None:
        return generate_clicks(_BATCH), steps or _STEPS
    batches = read_clicks(data, _BATCH)
    again = map(read_clicks, repeat(data) if steps and data.is_file() else (), repeat(_BATCH))
    return chain([next(batches)], batches, chain.from_iterable(again)), steps


def open_tables(directory: Path, client: Client) -> SSDEmbeddingBags:
    tables = SSDEmbeddingBags(
        [SSDTable(f"t_cat_{i}", _DIM, _CACHE_ROWS) for i in range(SPARSE_FEATURES)],
        directory,
        optimizer="rowwise_adagrad",
        learning_rate=0.03,
        enable_raw_embedding_streaming=True,
        address=client.address,
        model_name=client.model,
    )
    tables.reset()  # an earlier demo's rows do not belong with new dense layers
    return tables


def train(
    tables: SSDEmbeddingBags, batches: Iterator[Clicks], steps: int | None, console: Console
) -> None:
    torch.manual_seed(0)
    model = _DLRM()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    report_every = max((steps or _STEPS) // _REPORTS, 1)
    losses: list[float] = []
    examples, started = 0, time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=steps)
        for batch, following in pairwise(chain(batches, [None])):
            assert batch is not None
            embedded = tables(*_sparse(batch))
            if following is not None:
                tables.prefetch(*_sparse(following))
            logits = model(torch.from_numpy(batch.dense), embedded)
            loss = nn.functional.binary_cross_entropy_with_logits(
                logits, torch.from_numpy(batch.labels)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            progress.advance(task)
            losses.append(loss.item())
            examples += len(batch)
            if following is None:
                tables.flush()
            if following is None or len(losses) == report_every:
                console.print(_status(tables, losses, examples, time.monotonic() - started))
                losses.clear()


def _sparse(batch: Clicks) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(batch.ids.ravel()), torch.arange(batch.ids.size + 1)


def _status(tables: SSDEmbeddingBags, losses: list[float], examples: int, seconds: float) -> str:
    assert tables.stream is not None
    stats = tables.stream.stats()
    hits = stats.cache_hits / (stats.cache_hits + stats.cache_misses)
    return (
        f"step {stats.step:4}  loss {np.mean(losses):.4f}  {examples / seconds:6,.0f} examples/s  "
        f"cache hits {hits:.0%}  streamed {stats.rows_sent:7,} rows "
        f"({stats.rows_sent / seconds:,.0f}/s, {stats.bytes_sent / seconds / 1e6:.1f} MB/s)"
    )


def compare(tables: SSDEmbeddingBags, client: Client) -> tuple[int, int]:
    """The trainer's rows, and how many rows differ in any bit, are missing or are extra."""
    rows = differing = 0
    for table in tables.tables:
        found = 0
        for mine in tables.scan(table.name):
            theirs = client.get(table.name, mine.ids)
            same = (theirs.rows.view(np.uint32) == mine.rows.view(np.uint32)).all(axis=1)
            rows += len(mine)
            found += int(theirs.found.sum())
            differing += len(mine) - int((same & theirs.found).sum())
        differing += client.count(table.name) - found
    return rows, differing
