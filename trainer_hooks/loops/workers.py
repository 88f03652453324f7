"""`Workers`: brings back the persistent workers of a loader that is read in whole passes.

Such workers carry their random generators from one validation to the next, and take their seeds
from training's generator when they start. So a resumed run takes them through every earlier pass.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ps_core.torch_versions import private
from trainer_hooks.base.hooks import wrap
from trainer_hooks.loops.replay import Replay, keeps_workers


class Workers:
    """For a loader without persistent workers, it does nothing."""

    def __init__(self, loader: Any, epoch: Callable[[], int]) -> None:
        """`epoch` gives what the loader's sampler has been told for the pass that is beginning."""
        self.loader, self._epoch = loader, epoch
        self._replay, self._hooks = Replay(), ExitStack()
        self._watch()

    def stop_watching(self) -> None:
        self._hooks.close()

    def state_dict(self) -> dict[str, Any]:
        """Call this between passes."""
        ended = Replay()
        ended.load_state_dict(self._replay.state_dict())
        ended.begin([self.loader])
        return ended.state_dict() if keeps_workers(self.loader) else {}

    def catch_up(self, state: dict[str, Any]) -> None:
        """This leaves the shared generators in no useful state."""
        if state and keeps_workers(self.loader):
            self.stop_watching()
            self.loader._iterator = None  # which ends the workers of this run's sanity check
            self._replay.load_state_dict(state)
            self._replay.catch_up([self.loader])
            self._watch()

    def _watch(self) -> None:
        if keeps_workers(self.loader):
            wrap(self.loader, "_get_iterator", self._start_workers, self._hooks)
            self._watch_passes(private(self.loader, "_iterator"))

    def _start_workers(self, start: Callable[[], Any]) -> Any:
        self._replay = Replay()
        iterator = self._begin_pass(start)
        self._watch_passes(iterator)
        return iterator

    def _watch_passes(self, iterator: Any) -> None:
        if iterator is not None:
            wrap(iterator, "_reset", self._begin_pass, self._hooks)

    def _begin_pass(self, begin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._replay.begin([self.loader], self._epoch())
        self._replay.before_draw()
        return begin(*arguments, **keywords)
