"""Writing files as other programs do, and seeing what `ps-inspect import` makes of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.inspecting import Inspector, stored

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)
VECTORS = pa.array(list(MATRIX))
IDS = [13, 10, 17, 11]
ROWS = dict(zip(IDS, MATRIX.tolist(), strict=True))
NUMBERED = dict(enumerate(MATRIX.tolist()))


def parquet(path, columns, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, **options)
    return path


def rows_by_id(client, name):
    batch = stored(client, name)
    return dict(zip(batch.ids.tolist(), batch.rows.tolist(), strict=True))


def imported(client, path, *options):
    """The rows of the one table that the file gives."""
    (table,) = Inspector(client).json("import", path, *options)["tables"]
    return rows_by_id(client, table["name"])


def refusal(client, path, *options):
    """The error of an import, which must leave the server as it was."""
    before = client.tables()
    line = Inspector(client).error("import", path, *options)
    assert client.tables() == before
    return line
