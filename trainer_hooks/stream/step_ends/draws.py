"""`Draws`: tells the drawing of a batch from other changes to a loader or a random generator.

An epoch's end changes a loader too, and a loop may use a generator after its optimizer. What sets a
draw apart is that it does to the object what the loop has done to it before every forward pass.

An evaluation draws batches too, so what a generator did before it counts only in a loop that is
known to evaluate between drawing a batch and training on it.
"""

from trainer_hooks.base.generators import GENERATORS, WORDS
from trainer_hooks.stream.step_ends.fingerprints import Fingerprints, Path, changed

_GAPS_FOR_A_STRIDE = 2


class Draws:
    def __init__(self, start: Fingerprints, first_forward: Fingerprints) -> None:
        """The fingerprints are of a run's start and of its first forward pass."""
        self._gaps = 0
        self._had_gap_without_evaluation = False
        self._drawn_before_evaluation: set[str] = set()
        self._strides: dict[str, dict[Path, set[int | None]]] = {}
        """For each leaf that every gap has changed, up to two of the amounts by which it did."""
        for name in start.keys() & first_forward.keys():
            now = first_forward[name]
            if paths := [path for path in now if now[path] != start[name].get(path)]:
                self._strides[name] = {path: set() for path in paths}

    @property
    def names(self) -> set[str]:
        """Of the objects that have been drawn from before every forward pass."""
        return set(self._strides)

    def baseline(self, start: Fingerprints, evaluated: Fingerprints) -> Fingerprints:
        """What a draw is measured from, given a gap's start and the end of its last evaluation."""
        later = evaluated.keys() - self._drawn_before_evaluation
        return start | {name: evaluated[name] for name in later}

    def learn(
        self, start: Fingerprints, evaluated: Fingerprints, after: Fingerprints, *, exact: bool
    ) -> None:
        """`after` is of the gap's end. Unless `exact`, the forward pass lay in the gap too."""
        self._gaps += 1
        if not evaluated:
            self._had_gap_without_evaluation = True
        elif self._had_gap_without_evaluation:
            early = changed(start, evaluated) - changed(evaluated, after)
            self._drawn_before_evaluation |= early & self.names
        before = self.baseline(start, evaluated)
        for name, leaves in list(self._strides.items()):
            old, new = before.get(name, {}), after.get(name, {})
            for path, strides in list(leaves.items()):
                if old.get(path) == new.get(path):
                    del leaves[path]
                elif len(strides) < 2:
                    known = exact or name not in GENERATORS  # dropout draws from a generator too
                    strides.add(_stride(name, old.get(path), new.get(path)) if known else None)
            if not leaves:
                del self._strides[name]

    def made(self, before: Fingerprints, now: Fingerprints) -> set[str]:
        """The names of the objects that have been drawn from between these fingerprints."""
        return {
            name
            for name in self._strides.keys() & before.keys() & now.keys()
            if all(
                self._is_drawn(name, strides, before[name].get(path), now[name].get(path))
                for path, strides in self._strides[name].items()
            )
        }

    def _is_drawn(self, name: str, strides: set[int | None], old: object, new: object) -> bool:
        if old == new or (stride := _stride(name, old, new)) is None:
            return old != new
        if stride < 0:  # an epoch has ended, and a position of 0 means that none has begun
            return new != 0
        is_regular = self._gaps >= _GAPS_FOR_A_STRIDE and len(strides) == 1 and None not in strides
        return stride in strides or not is_regular


def _stride(name: str, old: object, new: object) -> int | None:
    if not (isinstance(old, int) and isinstance(new, int)):
        return None
    return (new - old) % WORDS if name in GENERATORS else new - old
