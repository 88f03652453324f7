"""`Driver`: what the callbacks for Lightning and Transformers share."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ps_core.arrays import MAX_ID
from ps_core.errors import ConflictError, InvalidInputError
from trainer_hooks.base.options import Stateful
from trainer_hooks.checkpoint.resume import resume
from trainer_hooks.stream.state_codec import copy_of
from trainer_hooks.stream.trainer_state import stateful_key

_NAME = "framework"


class Driver:
    """Resumes a framework's job, and runs `stream.steps` beside the framework's own loop."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        progress: Stateful,
        options: Mapping[str, Any],
    ) -> None:
        """`progress` is the framework's own state, and `options` are the user's for `resume`."""
        if _NAME in (options.get("stateful") or {}):
            raise InvalidInputError(
                f"the callback saves its own state as {_NAME!r}; give the object in `stateful` "
                "another name"
            )
        given = {"optimizers": [*optimizers, *options.get("optimizers", ())]}
        stateful = {**(options.get("stateful") or {}), _NAME: progress}
        self.stream = resume(model, **{**options, **given, "stateful": stateful})
        self._model, self._writes = model, _writes_to(model)
        job = self.stream._steps.job
        assert job
        self._objects = job.objects()
        del self._objects[stateful_key(_NAME)]
        resumed = self._objects if self.stream.step else {}
        self._loaded = {name: copy_of(name, each.state_dict()) for name, each in resumed.items()}
        self._steps = self.stream.steps(MAX_ID - 1)
        next(self._steps)

    def undo_repeated_work(self) -> None:
        """Load the saved state again, since the framework has rerun the saved epoch's hooks."""
        if _writes_to(self._model) != self._writes:
            raise ConflictError(
                "a hook changed the model's parameters as this run or its epoch began, which the "
                "saved run had done already; skip that change when the run has resumed"
            )
        for name, state in self._loaded.items():
            self._objects[name].load_state_dict(state)

    def end_step(self) -> None:
        self._loaded = {}
        next(self._steps)

    def finish(self) -> None:
        self._steps.close()
        self.stream.close()

    def abandon(self) -> None:
        """Close the stream without raising, since another error is propagating."""
        self.stream._close_and_log()


def _writes_to(model: nn.Module) -> int:
    return sum(p._version for p in model.parameters() if type(p) is nn.Parameter)
