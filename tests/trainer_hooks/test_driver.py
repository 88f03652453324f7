"""What the callbacks for Lightning and Transformers share. `resume/` runs the frameworks."""

import pytest
from torch import nn

from ps_core.errors import InvalidInputError
from trainer_hooks.loops.driver import Driver


def test_a_stateful_object_cannot_take_the_name_of_the_frameworks_own_state(to):
    options = to | {"stateful": {"framework": nn.Linear(1, 1)}}
    with pytest.raises(InvalidInputError, match=r"'framework'.*another name"):
        Driver(nn.Embedding(3, 2), [], nn.Identity(), options).finish()
