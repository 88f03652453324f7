"""`Resume`: a callback for Hugging Face's `Trainer` that streams the model, and resumes it.

    trainer.add_callback(trainer_hooks.transformers.Resume(trainer, snapshot_every=1000))

A step ends after its evaluation, just before the next batches are drawn. The `Trainer` has no event
there, and chooses its first epoch before any callback runs, so the callback wraps its methods.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from ps_core.errors import ConflictError, InvalidInputError
from ps_core.torch_versions import private
from trainer_hooks.base.generators import get_generators, set_generators
from trainer_hooks.base.hooks import wrap
from trainer_hooks.loops.driver import Driver
from trainer_hooks.loops.replay import Replay, keeps_workers
from trainer_hooks.stream.stream import Stream

__all__ = ["Resume"]

_OF_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_OF_TRAINER = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")


class Resume(TrainerCallback):  # type: ignore[misc]
    """`options` are those of `trainer_hooks.resume`. Its steps are the trainer's `global_step`."""

    def __init__(self, trainer: Any, **options: Any) -> None:
        if not hasattr(trainer, "get_batch_samples"):
            raise InvalidInputError(
                f"Resume takes the Trainer, not a {type(trainer).__name__}; call "
                "trainer.add_callback(Resume(trainer))"
            )
        self._trainer, self._options = trainer, options
        self._run: _Run | None = None

    @property
    def stream(self) -> Stream:
        """The stream of the running or last `train`."""
        if self._run is None:
            raise InvalidInputError("this callback has no stream until train() has begun")
        return self._run.driver.stream

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step:
            raise ConflictError(
                "this job would resume both from the server and from a checkpoint; call train() "
                "without resume_from_checkpoint"
            )
        self._run = _Run(self._trainer, self._options)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.finish()


class _Run:
    """One call of `Trainer.train`, and its progress as a `stateful` object."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._replay, self._hooks = trainer, Replay(), ExitStack()
        self._saved: dict[str, Any] | None = None  # until the first step
        self._epoch, self._inside, self._stopped = 0, False, False
        self._evaluations: dict[str | None, tuple[dict[str, Any], int]] = {}
        """For each loader with persistent workers: the generators at its start, and its passes."""
        self.driver = Driver(trainer.model_wrapped, [trainer.optimizer], self, options)
        self._global_step = trainer._initial_global_step = trainer.state.global_step
        methods: dict[str, Callable[..., Any]] = {
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._draw,
            "get_eval_dataloader": self._note_evaluation,
            "get_resumed_dataloader": lambda _, loader, *__: loader,
            "_load_rng_state": lambda *_: None,
        }
        for name, around in methods.items():
            wrap(trainer, name, around, self._hooks)

    def _run_epoch(self, run: Callable[..., None], **given: Any) -> None:
        trainer, epoch, loader = self._trainer, given["epoch"], given["train_dataloader"]
        if self._stopped or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
        if epoch < self._epoch or trainer.control.should_training_stop:
            return
        if self._saved and self._global_step:
            self._replay.catch_up([loader])
            self._replay.rewind([loader])
        if self._saved and self._inside:
            batches = self._replay.draws * trainer.args.gradient_accumulation_steps
            given |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
            given["resume_from_checkpoint"] = "the server"
        else:
            self._saved, self._epoch, self._inside = None, epoch, True
            self._replay.begin([loader])
        try:
            run(**given)
            if self._replay.draws >= given["num_update_steps_per_epoch"]:
                self._epoch, self._inside = epoch + 1, False
                self._replay.begin([loader])
            if trainer.control.should_training_stop:
                self._stopped = trainer.state.global_step < trainer.state.max_steps
                self._end_step()
        except BaseException:
            with self._hooks:
                self.driver.abandon()
            raise

    def _draw(self, draw: Callable[..., Any], iterator: Any, count: int, device: Any) -> Any:
        if saved := self._saved:
            each = self._trainer.args.gradient_accumulation_steps
            self._replay.repeat(lambda: draw(iterator, each, device))
            self._repeat_evaluations()
            self._load(saved)
            self.driver.undo_repeated_work()
            self._saved = None
        self._end_step()
        self._replay.before_draw()
        return draw(iterator, count, device)

    def _note_evaluation(self, get: Callable[[Any], Any], eval_dataset: Any = None) -> Any:
        loader, key = get(eval_dataset), eval_dataset if isinstance(eval_dataset, str) else None
        if keeps_workers(loader) and not self._saved:
            generators, passes = self._evaluations.get(key) or (get_generators(), 0)
            self._evaluations[key] = generators, passes + 1
        return loader

    def _repeat_evaluations(self) -> None:
        """Only their data is read. Workers that started later would draw a seed from training's."""
        vars(self._trainer).pop("_eval_dataloaders", None)
        for key, (generators, passes) in self._evaluations.items():
            loader = self._trainer.get_eval_dataloader(key)
            set_generators(generators)
            for _ in range(passes):
                deque(loader, maxlen=0)

    def _end_step(self) -> None:
        if self._trainer.state.global_step != self._global_step:
            self._global_step = self._trainer.state.global_step
            self.driver.end_step()

    def finish(self) -> None:
        with self._hooks:
            self._end_step()
            self.driver.finish()

    # The state

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        # Each call of `train` logs a summary at its end, which is no part of a checkpoint.
        logs = [entry for entry in trainer.state.log_history if "train_runtime" not in entry]
        return self._saved or {
            "place": (self._epoch, self._inside, self._stopped),
            "replay": self._replay.state_dict(),
            "evaluations": dict(self._evaluations),
            "state": {name: getattr(trainer.state, name) for name in _OF_STATE}
            | {"log_history": logs},
            "trainer": {name: private(trainer, name) for name in _OF_TRAINER},
            "scheduler": trainer.lr_scheduler.state_dict(),
            "callbacks": {name: each.state()["attributes"] for name, each in self._callbacks()},
        }

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self._saved, (self._epoch, self._inside, self._stopped) = state, state["place"]
        self._replay.load_state_dict(state["replay"])
        self._evaluations = dict(state["evaluations"])
        self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        trainer, state = self._trainer, deepcopy(state)
        vars(trainer.state).update(state["state"])
        vars(trainer).update(state["trainer"])
        trainer.lr_scheduler.load_state_dict(state["scheduler"])
        for name, each in self._callbacks():
            vars(each).update(state["callbacks"].get(name, {}))

    def _callbacks(self) -> list[tuple[str, Any]]:
        callbacks = self._trainer.callback_handler.callbacks
        exportable = [each for each in callbacks if isinstance(each, ExportableState)]
        return [(f"{at} {type(each).__name__}", each) for at, each in enumerate(exportable)]
