"""What a model's history should be, in plain Python. It shares no code with the product."""

from dataclasses import dataclass, field, replace

import numpy as np

SHARDS = frozenset({0, 1})
KEEP = 2


@dataclass(frozen=True)
class State:
    weights: np.ndarray
    step: int
    settled: bool = True


@dataclass(eq=False)
class Saved:
    name: str
    state: State
    parent: "Saved | None"
    lineage: int
    named: bool
    shards: set
    tags: dict = field(default_factory=dict)

    @property
    def complete(self):
        return self.shards == SHARDS

    @property
    def whole(self):
        return self.complete and self.state.settled


class Refused(Exception):
    """The product must raise, with this in its message."""


class ExpectedHistory:
    def __init__(self):
        self.live = None
        self.saved = []
        """In the order taken. A snapshot that has expired stays here, on no shard."""
        self.head = None
        self.lineage = self.lineages = 0
        self.promotions = []
        """Each target of the label, with the shards that remember the promotion."""
        self.edits = []
        """Each edit from outside as (snapshots taken before it, ids, rows)."""
        self.lost = None
        self.writes = 0

    @property
    def existing(self):
        return [each for each in self.saved if each.shards]

    @property
    def releases(self):
        return [target for target, shards in self.promotions if shards]

    def ancestry(self, start):
        while start:
            if start.shards:
                yield start
            start = start.parent

    def write(self, state):
        self.live, self.writes = state, self.writes + 1

    def save(self, name, *, named=False):
        shards = set(SHARDS - {self.lost})
        self.head = Saved(name, self.live, self.head, self.lineage, named, shards)
        self.saved.append(self.head)
        self.writes += 1

    def go_back(self, target):
        self.head, self.lineage, self.edits, self.lost = target, target.lineage, [], None
        self.write(target.state)

    def start_afresh(self, run, weights):
        if self.live:
            self.save(f"before-{run}")
        self.lineage = self.lineages = self.lineages + 1
        self.edits, self.lost = [], None
        self.write(State(weights, 0))

    def edit(self, ids, rows):
        self.edits.append((len(self.saved), ids, rows))
        self.write(replace(self.live, weights=_with_rows(self.live.weights, ids, rows)))

    def newest(self):
        for each in self.ancestry(self.head):
            if each.whole:
                return each
            if each.state.settled and SHARDS - each.shards == {self.lost}:
                raise Refused(f"shard {self.lost} has lost history")
        return None

    def resume_point(self):
        """The snapshot to go on from, or None for the live model, and the state that it gives."""
        newest = self.newest()
        usable = newest and newest.lineage == self.lineage
        if self.lost is not None:
            if not usable or (self.live.settled and self.live.step != newest.state.step):
                raise Refused(f"shard {self.lost} has lost history")
        elif self.live.settled:
            return None, self.live
        if not usable:
            raise Refused("started afresh" if newest else "no whole step")
        weights = newest.state.weights
        for taken_before, ids, rows in self.edits:
            if taken_before > self.saved.index(newest):
                weights = _with_rows(weights, ids, rows)
        return newest, replace(newest.state, weights=weights)

    def preserved(self):
        """The snapshots that nothing but an explicit delete may remove."""
        current = [s for s in self.ancestry(self.head) if s.lineage == self.lineage and s.whole]
        targets = list(dict.fromkeys(reversed(self.releases)))[:3]
        finals = {s.lineage: s for s in self.existing if s.lineage != self.lineage}
        finals |= {
            s.lineage: s for s in reversed([*self.ancestry(self.head)]) if s.lineage != self.lineage
        }
        last = sorted(finals.values(), key=self.saved.index)[-3:]
        longest = max((each.state.step for each in finals.values()), default=0)
        veterans = [each for each in finals.values() if each.state.step == longest]
        named = [each for each in self.existing if each.named]
        # A lineage of which a shard has lost its part has no final state left to keep.
        last = [each for each in last + veterans * (len(veterans) == 1) if each.complete]
        return {*current[:KEEP], *targets, *last, *named}


def _with_rows(weights, ids, rows):
    weights = weights.copy()
    weights[ids] = rows
    return weights
