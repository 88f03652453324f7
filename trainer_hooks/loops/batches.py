"""`Batches`: a place in the data, for any loader."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from ps_core.errors import ConflictError, InvalidInputError
from trainer_hooks.base.generators import get_generators, set_generators
from trainer_hooks.loops.replay import Replay, set_epoch

_Batch = TypeVar("_Batch")
_PIPELINES = "torchrec.distributed.train_pipeline"


class Batches(Generic[_Batch]):
    """A loader's batches, one epoch after another without end. Give it to `resume` as `stateful`.

    A resumed run reads its epoch again up to the saved place, so shuffling, workers and their
    prefetching need no care. `ahead` is the number of batches that the loop has drawn and not yet
    trained when a step ends: 2 under TorchRec's `TrainPipelineSparseDist`.
    """

    def __init__(self, loader: Iterable[_Batch], *, ahead: int | None = None) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
            raise InvalidInputError(
                f"Batches takes something that can be iterated again, such as a DataLoader, not a "
                f"{type(loader).__name__}"
            )
        if not (ahead is None or (isinstance(ahead, int) and ahead >= 0)):
            raise InvalidInputError(f"ahead must be an integer from 0 up, not {ahead!r}")
        self._loader, self._ahead = loader, ahead
        self._epoch, self._replay = 0, Replay()
        self._iterator: Iterator[_Batch] | None = None
        self._untrained: deque[dict[str, Any]] = deque(maxlen=ahead or 0)  # the place before each
        self._to_redraw: deque[dict[str, Any]] = deque()  # the generators before each

    @property
    def epoch(self) -> int:
        """The epoch of the last batch that was drawn, counted from 0."""
        return self._epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Batch:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if self._ahead is None and caller.startswith(_PIPELINES):
            raise InvalidInputError(
                "a TorchRec pipeline draws batches before it trains them; say how many with "
                "Batches(loader, ahead=N), which is len(pipeline.batches) after a step"
            )
        if self._iterator is None and self._replay.draws:
            self._find_place()
        if not self._to_redraw:
            return self._draw()
        now = get_generators()
        set_generators(self._to_redraw.popleft())
        try:
            return self._draw()
        finally:
            set_generators(now)

    def _draw(self) -> _Batch:
        if self._ahead:
            self._untrained.append(self._place() | {"generators": get_generators()})
        if self._iterator is not None:
            self._replay.before_draw()
            with suppress(StopIteration):
                return next(self._iterator)
            self._epoch += 1
        self._replay.begin([self._loader])
        self._iterator = self._iterate()
        self._replay.before_draw()
        with suppress(StopIteration):
            return next(self._iterator)
        raise InvalidInputError(f"epoch {self._epoch} of this loader has no batches")

    def _iterate(self) -> Iterator[_Batch]:
        set_epoch(self._loader, self._epoch)
        return iter(self._loader)

    def _find_place(self) -> None:
        now = get_generators()
        self._replay.catch_up([self._loader])
        self._replay.rewind([self._loader])
        iterator = self._iterate()
        try:
            self._replay.repeat(lambda: next(iterator))
        except StopIteration:
            raise ConflictError(
                f"the saved run drew {self._replay.draws} batches in epoch {self._epoch}, and this "
                "loader has fewer; resume with the same data, batch size and number of ranks"
            ) from None
        self._iterator = iterator
        set_generators(now)

    def _place(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "replay": self._replay.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        oldest = self._untrained[0] if self._untrained else self._place()
        redraws = [*(place["generators"] for place in self._untrained), *self._to_redraw]
        return {"epoch": oldest["epoch"], "replay": oldest["replay"], "redraws": redraws}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self._epoch, self._iterator, self._to_redraw = state["epoch"], None, deque(state["redraws"])
        self._replay.load_state_dict(state["replay"])
        self._untrained.clear()
