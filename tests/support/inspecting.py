"""Running ps-inspect in this process, and filling tables for it to look at."""

import json
import sys
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from ps_client import RowBatch, StateField
from ps_tools.cli import app

COMMAND = Path(sys.executable).with_name("ps-inspect")
ODD_IDS = [-(2**63), -1, 0, 5, 2**31, 2**32 + 5, 2**63 - 1]
ADAGRAD = (StateField("sum"), StateField("momentum", per_row=True))


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Inspector:
    """Aims at one client's server and model."""

    def __init__(self, client, environment=None):
        self.options = ["--address", client.address, "--model", client.model, "--timeout", "60"]
        self._environment = environment

    def run(self, *arguments):
        arguments = [*self.options, *map(str, arguments)]
        return CliRunner().invoke(app, arguments, env=self._environment, catch_exceptions=False)

    def text(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return strict_json(self.text(*arguments, "--json"))

    def error(self, *arguments):
        """The one line with which the command fails."""
        result = self.run(*arguments)
        assert (result.exit_code, result.stdout) == (1, ""), result.output
        (line,) = result.stderr.splitlines()
        return line


def fill(client, name, ids, dim=4, dtype="float32", *, step=1, seed=0, **schema):
    """Write random rows, with all that the schema has, and return them in order of id."""
    table = client.create_table(name, dim, dtype, **schema)
    ids, random = np.sort(np.array(ids, np.int64)), np.random.default_rng(seed)
    batch = RowBatch(
        ids,
        (random.normal(size=(len(ids), dim)) * 10).astype(table.dtype),
        random.integers(0, step + 1, len(ids)),
        {f.name: random.random(f.shape(len(ids), dim)).astype(f.dtype) for f in table.state},
        ids * 3 + 1000 if table.raw_ids else None,
    )
    with client.writer() as writer:
        writer.put_many([(name, batch)])
        writer.advance(step)
    return batch


def contents(batch):
    """As plain values that compare bit for bit."""
    return {
        "ids": batch.ids.tolist(),
        "rows": (batch.rows.dtype, batch.rows.shape, batch.rows.tobytes()),
        "steps": batch.steps.tolist(),
        "state": {name: (values.dtype, values.tobytes()) for name, values in batch.state.items()},
        "raw_ids": None if batch.raw_ids is None else batch.raw_ids.tolist(),
    }


def stored(client, name):
    batches = list(client.scan(name, state=True)) or [RowBatch.empty(client.table(name))]
    return RowBatch.concat(batches)
