"""`Resume`: a Lightning callback that streams the model, and goes on where the last run stopped.

    trainer = lightning.Trainer(callbacks=[trainer_hooks.lightning.Resume(snapshot_every=1000)])

Lightning has no hook between one batch's validation and the drawing of the next, which is where a
step ends, so the callback wraps two methods of its loops. A resumed run begins the saved epoch in
the ordinary way, draws the batches that were trained, and only then takes on the saved counts.
"""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ps_core.errors import ConflictError, InvalidInputError
from ps_core.torch_versions import private
from trainer_hooks.base.generators import get_generators, set_generators
from trainer_hooks.base.hooks import wrap
from trainer_hooks.loops.driver import Driver
from trainer_hooks.loops.replay import Replay, keeps_workers, knows_its_place
from trainer_hooks.loops.workers import Workers
from trainer_hooks.stream.stream import Stream

__all__ = ["Resume"]

_IN_TABLES_OR_CODE = (
    "optimizer_states",
    "loops",
    "hyper_parameters",
    "datamodule_hyper_parameters",
)
_OF_FETCHER = ("batches", "fetched", "done")


class Resume(Callback):  # type: ignore[misc]
    """`options` are those of `trainer_hooks.resume`. A step is a batch that ends with an update."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._fit: _Fit | None = None
        self._sigterm: Any = None

    @property
    def stream(self) -> Stream:
        """The stream of the running or last `fit`."""
        if self._fit is None:
            raise InvalidInputError("this callback has no stream until fit() has begun")
        return self._fit.driver.stream

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path:
            raise ConflictError(
                f"this job would resume both from the server and from {trainer.ckpt_path}; call "
                "fit() without ckpt_path"
            )
        unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        self._fit = _Fit(trainer, self._options)
        self._sigterm = signal.getsignal(signal.SIGTERM) if unhandled else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's own handler would stop each rank at a batch of its own, and save nothing.
        if self._sigterm and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm)
            # Lightning puts these handlers back after the stream has closed.
            handlers = private(trainer._signal_connector, "_original_handlers")
            handlers[signal.SIGTERM] = signal.SIG_DFL

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.after_batch()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.finish()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.after_training()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._fit:
            self._fit.abandon()


class _Fit:
    """One call of `Trainer.fit`, and its progress as a `stateful` object."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._replay, self._hooks = Replay(), ExitStack()
        self._validation: list[Workers] = []  # one for each validation loader
        self._saved: dict[str, Any] | None = None  # until the first batch
        self._sums: dict[str, Any] = {}  # of logged values, until that batch has logged them again
        self._place = {"epoch": trainer.current_epoch, "inside": False, "generators": {}}
        self.driver = Driver(trainer.model, trainer.optimizers, self, options)
        self._global_step = trainer.global_step
        # The first epoch's iterator is made before that epoch begins.
        set_generators(self._place["generators"])
        self._place["generators"] = get_generators()
        wrap(trainer.fit_loop, "on_advance_start", self._begin_epoch, self._hooks)
        wrap(self._loop.val_loop, "reset", self._begin_validation, self._hooks)
        self._hooks.callback(self._watch_validation_loaders, [])
        wrap(self._loop, "advance", self._run_batch, self._hooks)

    # Lightning's loops

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        if self._saved and "loaded at" in self._place:
            fit_loop._last_train_dl_reload_epoch = self._place["loaded at"]
            self._catch_up_validation(self._saved["validation"])
            self._catch_up()
            self._replay.rewind(self._loaders if trainer.current_epoch else [])
        if not (self._saved and self._place["inside"]):
            self._saved = None
            self._mark_epoch(inside=True)
        begin()

    def _catch_up(self) -> None:
        period = self._trainer.reload_dataloaders_every_n_epochs
        if not period or (period > 1 and not self._place["loaded at"]):
            self._replay.catch_up(self._loaders, begun=True)
        elif period > 1 and any(map(keeps_workers, self._loaders)):
            raise ConflictError(
                "the persistent_workers of a reloaded loader cannot be brought back to their "
                "state; turn them off, or set reload_dataloaders_every_n_epochs to 0 or 1"
            )

    def _mark_epoch(self, *, inside: bool) -> None:
        epoch, fit_loop = self._trainer.current_epoch, self._trainer.fit_loop
        self._place = {
            "epoch": epoch,
            "inside": inside,
            "generators": self._place["generators"],
            "loaded at": private(fit_loop, "_last_train_dl_reload_epoch"),
        }
        self._replay.begin(self._loaders)

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if saved := self._saved:
            self._find_place(saved, fetcher)
            self._load(saved)
            self.driver.undo_repeated_work()
            self._saved = None
        self._end_step()
        self._replay.before_draw()
        advance(fetcher)

    def _begin_validation(self, reset: Callable[[], None]) -> None:
        self._watch_validation_loaders(self._validation_loaders)
        reset()

    def _watch_validation_loaders(self, loaders: list[Any]) -> None:
        """Lightning may have loaded new ones, whose workers start afresh."""
        epoch = partial(getattr, self._trainer, "current_epoch")
        known = {id(each.loader): each for each in self._validation}
        self._validation = [
            known.pop(id(each)) if id(each) in known else Workers(each, epoch) for each in loaders
        ]
        for replaced in known.values():
            replaced.stop_watching()

    def _catch_up_validation(self, saved: dict[str, Any]) -> None:
        val_loop = self._loop.val_loop
        if saved["workers"] and not self._validation_loaders:  # this epoch has no validation
            self._trainer.validating = True
            val_loop.setup_data()
            self._trainer.training = True
        val_loop._last_val_dl_reload_epoch = saved["loaded at"]
        self._watch_validation_loaders(self._validation_loaders)
        for workers, state in zip(self._validation, saved["workers"], strict=False):
            workers.catch_up(state)

    def _find_place(self, saved: dict[str, Any], fetcher: Any) -> None:
        if "loaders" in saved:
            for loader, state in zip(self._loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            fetcher.iterator = iter(fetcher.combined_loader)
            vars(fetcher).update(saved["fetcher"])
        elif not hasattr(fetcher, "batches"):
            raise ConflictError(
                "a training_step that takes dataloader_iter resumes inside an epoch only if its "
                "loader has state_dict() and load_state_dict()"
            )
        else:
            self._replay.repeat(lambda: next(fetcher, None))

    def _end_step(self) -> None:
        if self._trainer.global_step != self._global_step:
            self._global_step = self._trainer.global_step
            self.driver.end_step()

    def after_batch(self) -> None:
        """Means over the epoch, which a scheduler may watch, go on from the saved sums."""
        metrics = self._logged()
        for key in self._sums.keys() & metrics.keys():
            metric, (value, count) = metrics[key], self._sums.pop(key)
            combine = torch.add
            if metric.meta.is_max_reduction or metric.meta.is_min_reduction:
                combine = metric.meta.reduce_fx
            metric.value = combine(value.to(metric.value.device), metric.value)
            if count is not None:
                metric.cumulated_batch_size = metric.cumulated_batch_size + count.item()

    def after_training(self) -> None:
        progress = self._loop.batch_progress
        trained_all = progress.current.completed >= self._trainer.num_training_batches
        if not self._saved and (trained_all or progress.is_last_batch):
            self._mark_epoch(inside=False)
        self._end_step()
        self.finish()

    def finish(self) -> None:
        with self._hooks:
            self.driver.finish()

    def abandon(self) -> None:
        with self._hooks:
            self.driver.abandon()

    @property
    def _loaders(self) -> list[Any]:
        combined = private(self._trainer.fit_loop, "_combined_loader")
        return [] if combined is None else list(combined.flattened)

    @property
    def _validation_loaders(self) -> list[Any]:
        combined = private(self._loop.val_loop, "_combined_loader")
        return [] if combined is None else list(combined.flattened)

    def _logged(self) -> dict[str, Any]:
        results = private(self._loop, "_results").items()
        return {key: each for key, each in results if each.is_tensor and each.meta.on_epoch}

    # The state

    def state_dict(self) -> dict[str, Any]:
        if self._saved:
            return self._saved
        trainer, inside = self._trainer, self._place["inside"]
        checkpoint = private(trainer, "_checkpoint_connector").dump_checkpoint(False)
        # WeightAveraging puts its average under "state_dict", and the model under another key.
        live = "current_model_state" if "current_model_state" in checkpoint else "state_dict"
        state = {
            "place": self._place,
            "replay": self._replay.state_dict(),
            "loop": self._loop.state_dict(),
            "checkpoint": {
                k: v for k, v in checkpoint.items() if k not in (live, *_IN_TABLES_OR_CODE)
            },
            "live": live,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "sums": self._sums
            | {
                key: (each.value, getattr(each, "cumulated_batch_size", None))
                for key, each in self._logged().items()
                if inside and not each.has_reset
            },
            "stopped": trainer.should_stop,
            "validation": {
                "loaded at": private(self._loop.val_loop, "_last_val_dl_reload_epoch"),
                "workers": [each.state_dict() for each in self._validation],
            },
        }
        if inside and all(map(knows_its_place, self._loaders)):
            fetcher = vars(private(trainer.fit_loop, "_data_fetcher"))
            state["loaders"] = [loader.state_dict() for loader in self._loaders]
            state["fetcher"] = {name: fetcher[name] for name in _OF_FETCHER if name in fetcher}
        return state

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self._saved, self._place, self._sums = state, dict(state["place"]), dict(state["sums"])
        self._replay.load_state_dict(state["replay"])
        epochs = self._trainer.fit_loop.epoch_progress
        for tracker in (epochs.total, epochs.current):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), self._place["epoch"]))
        self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        trainer, state = self._trainer, deepcopy(state)
        self._loop.load_state_dict(state["loop"])
        for loop in (self._loop, *vars(self._loop).values()):
            if hasattr(loop, "on_iteration_done"):
                loop.on_iteration_done()  # or Lightning would adjust the counts for a restart
        module, connector = trainer.lightning_module, trainer._checkpoint_connector
        connector._loaded_checkpoint = state["checkpoint"] | {state["live"]: module.state_dict()}
        try:
            connector.restore_datamodule()
            module.on_load_checkpoint(connector._loaded_checkpoint)
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_lr_schedulers()
        finally:
            connector._loaded_checkpoint = {}
        trainer._logger_connector._callback_metrics.update(state["metrics"])
        trainer.should_stop = state["stopped"]
