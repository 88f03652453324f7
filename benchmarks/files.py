"""The memory of `import` for each format, and of `export` to a checkpoint, at two sizes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
import torch.distributed.checkpoint as dcp
from deltalake import write_deltalake
from safetensors.numpy import save_file

from benchmarks import stores
from benchmarks.processes import peak_of_inspect
from benchmarks.report import Figure
from benchmarks.workload import DIM
from ps_core.arrays import Array

_SMALL_ROWS = 400_000
"""Enough to fill the writer's queue, which is bounded but would otherwise pass for growth."""
_SMALL_TEXT_ROWS = 100_000
"""Text is parsed too slowly to fill that queue."""


def _vectors(rows: Array) -> pa.Table:
    values = pa.FixedSizeListArray.from_arrays(rows.ravel(), DIM)
    return pa.table({"id": np.arange(len(rows)), "values": values})


def _text(rows: Array, path: Path, first: dict[str, pa.Array], **options: object) -> None:
    columns = first | {f"e{n}": rows[:, n] for n in range(DIM)}
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(**options))


def _words(rows: Array, path: Path) -> None:
    words = {"word": pa.array(f"w{n}" for n in range(len(rows)))}
    _text(rows, path, words, include_header=False, delimiter=" ", quoting_style="none")


def _dcp(rows: Array, path: Path, **options: object) -> None:
    dcp.save({"t": torch.from_numpy(rows)}, checkpoint_id=path, no_dist=True, **options)


def _ranks_safetensors(rows: Array, path: Path) -> None:
    _dcp(rows, path, storage_writer=dcp.HuggingFaceStorageWriter(str(path), save_distributed=True))


_WRITERS: dict[str, tuple[str, Callable[[Array, Path], object]]] = {
    "safetensors": ("t.safetensors", lambda rows, path: save_file({"t": rows}, path)),
    "a distributed checkpoint": ("t", _dcp),
    "the same in safetensors": ("t", _ranks_safetensors),
    "torch.save": ("t.pt", lambda rows, path: torch.save(torch.from_numpy(rows), path)),
    ".npz": ("t.npz", lambda rows, path: np.savez(path, t=rows)),
    "a compressed .npz": ("t.npz", lambda rows, path: np.savez_compressed(path, t=rows)),
    "Parquet": ("t.parquet", lambda rows, path: pq.write_table(_vectors(rows), path)),
    "Delta Lake": ("t", lambda rows, path: write_deltalake(path, _vectors(rows))),
    "CSV": ("t.csv", lambda rows, path: _text(rows, path, {"id": np.arange(len(rows))})),
    "word vectors with keys": ("t.txt", _words),
}


def memory(_repeats: int) -> Iterator[Figure]:
    """One table in one file, so that nothing is bounded merely by an end. It runs once."""
    for form, (name, write) in _WRITERS.items():
        small = _SMALL_TEXT_ROWS if name.endswith((".csv", ".txt")) else _SMALL_ROWS
        peaks = defaultdict(list)
        for count in (10 * small, small):
            # Eighths are exact and short in text.
            rows = np.random.default_rng(0).integers(-80, 80, (count, DIM), np.int8) / np.float32(8)
            sample = np.arange(0, count, 997)
            with stores.ours() as store, stores.scratch() as folder:
                write(rows, path := folder / name)
                options = ["--files", 1] * (write is _ranks_safetensors)
                peaks["import from"].append(peak_of_inspect(store.client, "import", path, *options))
                assert np.array_equal(store.client.get("t", sample).rows, rows[sample])
                if write is _dcp:
                    export = ("export", folder / "out", "--format", "dcp")
                    peaks["export to"].append(peak_of_inspect(store.client, *export))
        for verb, (large, tenth) in peaks.items():
            what = f"Peak memory of {verb} {form}, {10 * small // 10**6} M rows"
            yield Figure(what, "MiB", [large], "a tenth of them", [tenth], at_most=1.25)
