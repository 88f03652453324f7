"""A writer and a follower for a released client to run. Each line of stdin makes ten more steps.

It prints the rows that it has written as JSON, once the follower has exactly those too.
"""

import json
import sys

import numpy as np

from ps_client import Client, events

truth, followed, step = {}, {}, 0
with Client() as client, client.writer("released") as writer:
    client.create_table("t", 16)
    subscription, copies = client.subscribe(), 0
    for line in sys.stdin:
        for step in range(step + 1, step + 11):  # noqa: B020
            generator = np.random.default_rng(step)
            ids = generator.choice(3000, 330, replace=False) - 1500
            rows = generator.random((300, 16), np.float32)
            writer.put("t", ids[:300], rows, step)
            writer.delete("t", ids[300:], step)
            writer.flush()
            truth |= dict(zip(ids[:300].tolist(), rows.tolist(), strict=True))
            for gone in ids[300:].tolist():
                truth.pop(gone, None)
        for event in subscription:
            copies += isinstance(event, events.CopyStarted)
            if isinstance(event, events.Changes):
                batch = event.batch
                followed |= dict(zip(batch.ids.tolist(), batch.rows.tolist(), strict=True))
                for gone in batch.deleted.tolist():
                    followed.pop(gone, None)
            elif isinstance(event, events.Position) and event.progress.step == step:
                break
        assert followed == truth
        if name := line.strip():
            client.create_snapshot(name)
        print(json.dumps({"rows": truth, "copies": copies}), flush=True)
