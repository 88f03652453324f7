"""An export of a job that meant to resume, with each kind of value that its state can hold."""

from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainer_hooks
from tests.support.inspecting import Inspector

SAMPLE = Path(__file__).parents[1] / "fixtures" / "state1" / "job.safetensors"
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
    assert Inspector(client).run("import", SAMPLE).exit_code == 0
    model, holder = nn.Embedding(2, 2), Holder()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    to = {"address": client.address, "model_name": client.model}
    with trainer_hooks.resume(model, **to, optimizers=[optimizer], stateful={"it": holder}) as job:
        assert job.step == 3
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert model.weight.tolist() == [[-0.75, -0.75]] * 2
    assert torch.initial_seed() == 12
    assert repr(holder.state) == repr(STATE)
