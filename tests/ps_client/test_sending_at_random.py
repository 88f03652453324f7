"""Everything that can happen to a writer's queues, in a seeded order, against dictionaries."""

import random

import numpy as np
import pytest

from ps_client import Client, errors
from ps_client.writer import rate
from tests.support.proxy import Proxy
from tests.support.tables import DictSource, contents, random_rows


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fleet", [False, True])
@pytest.mark.thorough
def test_every_snapshot_and_the_end_are_exact(request, model_name, monkeypatch, fleet, seed):
    monkeypatch.setattr(rate, "_FULL_BYTES", 512)  # so that rounds and full sends take long
    server = request.getfixturevalue("shared_fleet" if fleet else "shared_server")
    dice, sources, cuts = random.Random(seed), [DictSource(name) for name in "ab"], []
    with (
        Proxy((server[0] if fleet else server).port) as proxy,
        Client(proxy.address, model_name) as client,
    ):
        with client.writer(paced=True, dirty_limit=300) as writer:
            for source in sources:
                source.set(range(400), random_rows(400))
                writer.track(source, repair=seed % 2 == 1 and source is sources[0])
            for step in range(1, 120):
                for source in sources:
                    ids = dice.sample(range(500), dice.choice([1, 20, 20, 20, 150]))
                    with source.lock:
                        source.step = step
                        source.set(ids, random_rows(len(ids), seed=step))
                        for gone in ids[::3]:
                            del source.rows[gone]
                    writer.mark(source, np.array(ids))
                event = dice.choices(
                    ["advance", "cut", "resend", "break", "flush"], [9, 4, 1, 1, 1]
                )
                match event[0]:
                    case "cut":
                        cuts.append((writer.cut(step), [dict(s.rows) for s in sources]))
                    case "resend":
                        writer.resend(dice.choice(sources))
                    case "break":
                        proxy.cut()
                    case "flush":
                        writer.advance(step)
                        writer.flush()
                    case _:
                        writer.advance(step)
            writer.flush()
            for future, _ in cuts:
                future.exception(60)
            cuts.append((writer.cut(120), [source.rows for source in sources]))
        assert [contents(client, name) for name in "ab"] == [source.rows for source in sources]
        assert not cuts[-1][0].exception(0)
        for future, expected in cuts:
            if not isinstance(future.exception(0), errors.NotReadyError):
                name = future.result().name
                assert [contents(client, table, snapshot=name) for table in "ab"] == expected
