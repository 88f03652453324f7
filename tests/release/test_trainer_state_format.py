"""An export of a job that meant to resume, with each kind of value that its state can hold."""

import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainer_hooks
from tests.support.inspecting import Inspector

FIXTURES = Path(__file__).parents[1] / "fixtures"
STATE = {
    "scalars": [None, True, 2**80, -0.5, "text", 1j, b"\0", bytearray(2)],
    "collections": ({1}, frozenset({2}), deque([3], 4)),
    "mappings": OrderedDict({(5, 6): Counter(a=7)}),
    "arrays": [torch.tensor([[8, 9]], dtype=torch.bfloat16), np.int16([10]), np.float32(11)],
}


class Holder:
    state = None

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_format_1_resumes_with_its_settings_generator_and_stateful_objects(client):
    """The job began with zeros, took three steps down a gradient of 1, and seeded torch with 12."""
    assert Inspector(client).run("import", FIXTURES / "state1" / "job.safetensors").exit_code == 0
    model, holder = nn.Embedding(2, 2), Holder()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    to = {"address": client.address, "model_name": client.model}
    with trainer_hooks.resume(model, **to, optimizers=[optimizer], stateful={"it": holder}) as job:
        assert job.step == 3
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert model.weight.tolist() == [[-0.75, -0.75]] * 2
    assert torch.initial_seed() == 12
    assert repr(holder.state) == repr(STATE)


def test_format_2_resumes_with_what_format_1_lacked(client):
    """The job took three steps down a gradient of 1, and seeded each generator with 12.

    It had a parameter outside the model, and halved its rate after each step.
    """
    assert Inspector(client).run("import", FIXTURES / "state2" / "job.safetensors").exit_code == 0
    model, outside, holder = nn.Embedding(2, 2), nn.Parameter(torch.ones(())), Holder()
    optimizer = torch.optim.SGD([model.weight, outside], lr=1, momentum=0.5)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    to = {"address": client.address, "model_name": client.model}
    with trainer_hooks.resume(model, **to, stateful={"it": holder}) as job:
        assert (job.step, halving.last_epoch, optimizer.param_groups[0]["lr"]) == (3, 3, 0.125)
    assert {*model.weight.flatten().tolist(), outside.item()} == {-(1 + 1.5 / 2 + 1.75 / 4)}
    assert {state["momentum_buffer"].max().item() for state in optimizer.state.values()} == {1.75}
    assert random.random() == random.Random(12).random()
    assert np.random.rand() == np.random.RandomState(12).rand()
    assert torch.equal(holder.state.pop("large"), torch.arange(5000, dtype=torch.int32))
    assert holder.state.pop("sparse").to_dense().tolist() == [0, 13]
    assert repr(holder.state) == repr(STATE)
