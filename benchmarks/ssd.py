"""SSD-backed tables beside a TBE that holds all its rows in memory."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

import trainer_hooks
from benchmarks import models, stores
from benchmarks.report import Figure, in_turns
from benchmarks.workload import BATCH, CAPPED_ROWS, DIM, TABLES

_OFFSETS = torch.arange(len(TABLES) * BATCH + 1)


def _both(
    folder: Path, cache_rows: list[int], batches: list[torch.Tensor]
) -> list[torch.nn.Module]:
    """A TBE and SSD-backed tables that start from the same rows, for the ids of these batches."""
    torch.set_num_threads(1)
    tables = [trainer_hooks.SSDTable(n, DIM, c) for n, c in zip(TABLES, cache_rows, strict=True)]
    where = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    tbe = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(n, DIM, *where) for n in CAPPED_ROWS])
    for table, weights, ids in zip(
        tables, tbe.split_embedding_weights(), _touched(batches), strict=True
    ):
        weights[ids] = torch.from_numpy(table.initial_rows(ids))
    return [tbe, trainer_hooks.SSDEmbeddingBags(tables, folder)]


def _touched(batches: list[torch.Tensor]) -> list[np.ndarray]:
    ids = torch.stack(batches).view(len(batches), len(TABLES), BATCH)
    return [ids[:, table].unique().numpy() for table in range(len(TABLES))]


def _check_equal(tbe: torch.nn.Module, bags: torch.nn.Module, ids: torch.Tensor) -> None:
    with torch.no_grad():
        assert torch.equal(tbe(ids, _OFFSETS), bags(ids, _OFFSETS))


def _embedding_steps(*modules: torch.nn.Module) -> list[Callable[[torch.Tensor], None]]:
    steps = []
    for module in modules:
        torch.manual_seed(0)
        steps.append(models.embedding_step(lambda ids, module=module: module(ids, _OFFSETS)))
    return steps


def all_hits(repeats: int) -> Iterator[Figure]:
    batches = [models.fresh_ids() for _ in range(40)]
    with stores.scratch() as folder:
        tbe, bags = _both(folder, [len(ids) for ids in _touched(batches)], batches)
        plain, ours = _embedding_steps(tbe, bags)
        for step in (plain, ours):
            models.milliseconds_a_step(step, batches)
        got = in_turns(
            2 * repeats,
            plain=lambda: 1000 / models.milliseconds_a_step(plain, batches),
            ours=lambda: 1000 / models.milliseconds_a_step(ours, batches),
        )
        _check_equal(tbe, bags, batches[0])
        bags.close()
    what = "Embedding-only step on SSD tables, all hits"
    yield Figure(what, "steps/s", got["ours"], "a plain TBE", got["plain"], at_least=0.7)


class _SparseArch(torch.nn.Module):
    def __init__(self, tables: torch.nn.Module) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, now_and_next: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        output = self.tables(now_and_next[0], _OFFSETS)
        if isinstance(self.tables, trainer_hooks.SSDEmbeddingBags):
            self.tables.prefetch(now_and_next[1], _OFFSETS)
        return output.view(BATCH, len(TABLES), DIM)


def small_cache(repeats: int) -> Iterator[Figure]:
    warm, count, repeats = 200, 3, 4 * repeats  # short turns, as whole steps are noisy
    batches = [models.fresh_ids() for _ in range(warm + count * repeats + 2)]
    touched = np.array([len(ids) for ids in _touched(batches)])
    # Each table must fit a batch. The rest of the tenth goes by the rows that each has touched.
    least = np.max([[len(ids) for ids in _touched([batch])] for batch in batches], axis=0)
    cache_rows = least + (touched - least) * (touched.sum() // 10 - least.sum()) // touched.sum()
    with stores.scratch() as folder:
        modules = _both(folder, cache_rows.tolist(), batches)
        runs = []
        for module, step in zip(modules, _embedding_steps(*modules), strict=True):
            models.milliseconds_a_step(step, batches[:warm])
            torch.manual_seed(0)
            model = models.dlrm()
            model.sparse_arch = _SparseArch(module)
            whole, pairs = models.whole_step(model), itertools.pairwise(batches[warm:])
            whole(next(pairs))
            runs.append(
                lambda whole=whole, pairs=pairs: (
                    1000 / models.milliseconds_a_step(whole, list(itertools.islice(pairs, count)))
                )
            )
        got = in_turns(repeats, plain=runs[0], ours=runs[1])
        _check_equal(*modules, batches[0])
        modules[1].close()
    what = "Whole DLRM step on SSD tables, 10% cache"
    yield Figure(what, "steps/s", got["ours"], "in memory", got["plain"], at_least=0.93)
