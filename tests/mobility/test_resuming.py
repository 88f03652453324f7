"""A job goes on from a copy, a mirror or a moved model as it would have at the source."""

import pytest
import torch

import trainer_hooks
from tests.support.inspecting import Inspector

pytestmark = pytest.mark.slow


def train(client, steps, *, then=lambda: None, **options):
    """Returns the step that it started from, and its weights."""
    torch.manual_seed(0)
    model = torch.nn.Embedding(100, 4)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    decay = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.9)
    options |= {"optimizers": [sgd], "stateful": {"decay": decay}, "snapshot_every": 5}
    with trainer_hooks.resume(model, client.address, model_name=client.model, **options) as stream:
        first = stream.step
        for step in stream.steps(steps):
            sgd.zero_grad()
            model(torch.randint(100, (8,))).square().sum().backward()
            sgd.step()
            decay.step()
            if step == 7:
                then()
    return first, model.weight.tolist()


@pytest.mark.parametrize("command", [["copy"], ["mirror"], ["move", "--yes"]])
def test_a_job_goes_on_bit_for_bit_on_the_other_fleet(here, there, client, command):
    train(here, 7)
    Inspector(here).text(*command, "--to", there.address)
    first, weights = train(there, 12, takeover=command == ["mirror"])
    assert first >= 5 and weights == train(client, 12)[1]
    assert len({snapshot.lineage for snapshot in there.snapshots()}) == 1


def test_a_running_job_keeps_its_run_and_its_history_through_a_move(here, there):
    _, weights = train(
        here, 16, then=lambda: Inspector(here).text("move", "-y", "--to", there.address)
    )
    assert there.get("weight", range(100)).rows.tolist() == weights
    snapshots = there.snapshots()
    assert {(each.progress.run, each.abandoned) for each in snapshots} == {
        (there.progress().run, False)
    }
    assert not any(each.name.startswith("before-") for each in snapshots)
