"""A shard's engine in this process, without gRPC."""

import contextlib

import numpy as np

from ps_core.arrays import MAX_ID, MIN_ID
from ps_core.batch import RowBatch
from ps_core.placement import Placement
from ps_core.schema import TableSchema
from ps_server.engine.directory import DataDirectory
from ps_server.engine.engine import Engine, EngineOptions
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from tests.support.tables import as_dict, random_rows


@contextlib.contextmanager
def opened(folder, **options):
    with contextlib.closing(DataDirectory(folder, Placement(), 0)) as directory:
        options = EngineOptions(1 << 22, 1 << 20, **options)
        with contextlib.closing(Engine(directory, options)) as engine:
            yield engine


def put(engine, model, ids, seed=0, table="t", dim=16):
    """Write random rows, to a new table if need be, and return them by id."""
    apply, ids = engine.committer.apply, np.array(ids, np.int64)
    catalog = apply(lambda now: tables.create(now, model, TableSchema(table, dim))).result()
    edits, rows = RowEdits(engine.live.lookup), random_rows(len(ids), dim, seed)
    edits.put(catalog.model(model).find(table), RowBatch(ids, rows, np.zeros_like(ids)), 1)
    apply(lambda _: Commit(blocks=edits.blocks)).result()
    return as_dict(ids, rows)


def stored(view, model, table="t"):
    """A table's rows by id, from the live rows or from a snapshot's view."""
    space, found, first = view.catalog.model(model).find(table).rows, {}, MIN_ID
    while first is not None:
        _, page = view.page(space, first, MAX_ID, 10_000)
        found |= as_dict(page.ids, space.layout.fields(page.records)["row"])
        first = page.next
    return found


def take_snapshot(engine, model, name):
    (folder := engine.directory.snapshots / name).mkdir()
    engine.snapshot_files.write(model, folder)
    return folder


def table_files(folder):
    """The size of each table file in or below a folder, by its inode."""
    sizes = {}
    for path in list(folder.rglob("*.sst")):
        with contextlib.suppress(FileNotFoundError):  # compacted meanwhile
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sizes
