"""Snapshots of release 0.2.0 had no history, and get one when their shards are upgraded."""

import pytest

from ps_client import Client
from tests.support.released import run_python
from tests.support.servers import make_fleet, start_all

pytestmark = pytest.mark.slow

OLD_PROGRAM = """
import numpy as np
from ps_client import Client
for model in ("plain", "rolled back"):
    client = Client(model=model)
    client.create_table("t", 2)
    with client.writer() as writer:
        for step, name in ((9, "c"), (3, "b"), (5, "a")):
            writer.put("t", np.arange(20), np.full((20, 2), step, "f"), step)
            writer.cut(step, name).result(60)
    client.promote("c")
client.rollback("b")
"""


def test_old_snapshots_keep_their_order_names_and_labels(released, tmp_path, started):
    started.extend(shards := make_fleet(tmp_path, [1, 1]))
    for shard in shards:
        shard.source = released
    run_python(released, "-c", OLD_PROGRAM, cwd=tmp_path, PS_ADDRESS=start_all(shards)[0].address)
    for _ in range(2):  # the second start must find what the first has made of them
        for shard in shards:
            shard.kill()
            shard.source = None
        start_all(shards)
        for model, latest in (("plain", "a"), ("rolled back", "b")):
            with Client(shards[0].address, model) as client:
                assert [
                    (each.name, each.parent, each.abandoned) for each in client.snapshots()
                ] == [
                    ("c", None, False),
                    ("b", "c", False),
                    ("a", "b", latest != "a"),
                ]
                labels = {name: label.snapshot for name, label in client.labels().items()}
                assert labels == {"latest": latest, "production": "c"}
