"""What the tests of `ps-valkey` share."""

import numpy as np
import pytest

from ps_core.quantize import encode_rows
from serving_hooks.follower.loop import Follower
from serving_hooks.follower.status import Status
from serving_hooks.valkey.connection import connect
from serving_hooks.valkey.sink import ValkeySink
from tests.support.servers import wait_until

RIGHTS = "+eval +hget +hmget +hset +hdel +hkeys +hlen +unlink +info +command +cluster|slots +asking"


def on(*programs):
    """Runs a test with each of these as its `node`."""
    return pytest.mark.parametrize("node", programs, indirect=True)


def follow_here(client, url, scheme, choice=None, password_file=None):
    status = Status(client, "here")
    sink = ValkeySink(
        client, status, lambda: connect([url], password_file), scheme, live=choice is None
    )
    return Follower(client, status, sink, choice), status


class Table:
    """A table on the server, and a plain dict of what it should hold."""

    def __init__(self, client, name="user", dim=6):
        self.client, self.name, self.dim = client, name, dim
        self.rows, self.step = {}, 0
        self._rng = np.random.default_rng(0)
        client.create_table(name, dim)

    def change(self, put=(), delete=()):
        self.step += 1
        put, delete = np.array(put, np.int64), np.array(delete, np.int64)
        rows = self._rng.standard_normal((len(put), self.dim), np.float32)
        with self.client.writer() as writer:
            writer.put(self.name, put, rows, self.step)
            writer.delete(self.name, delete, self.step)
        self.rows |= dict(zip(put.tolist(), rows, strict=True))
        for row_id in delete.tolist():
            self.rows.pop(row_id, None)

    def expected(self, encoding="exact"):
        return {i: encode_rows(row[None], encoding).tobytes() for i, row in self.rows.items()}

    def check(self, reader, encoding="exact"):
        """The status must not claim a step before its rows are there."""
        wait_until(lambda: reader.meta("status").get("step") == self.step)
        assert reader.rows(self.name) == self.expected(encoding)
