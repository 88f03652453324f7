"""Choosing the step from which `resume` goes on."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ps_client import Client
from ps_client.sources.fleet import FleetSource
from ps_core.errors import NotReadyError
from ps_core.schema import Progress
from trainer_hooks.stream.trainer_state import SavedState

_log = logging.getLogger(__name__)

FIRST_RUN = "start-"
"""Begins the id of a run that trains no step before it has a snapshot of step 0."""


@dataclass(frozen=True)
class Start:
    """A finished step to go on from."""

    snapshot: str | None
    """Or else the live model."""
    step: int
    world_size: int | None
    """Of the run, if its ranks saved their state there."""

    def __str__(self) -> str:
        where = "the live model" if self.snapshot is None else f"snapshot {self.snapshot!r}"
        return f"step {self.step} of {where}"


def _whole_steps(client: Client, live: Progress) -> Iterator[tuple[str | None, Progress]]:
    """Newest first."""
    snapshots = [each for each in reversed(client.snapshots()) if each.whole]
    # A snapshot of the same step is better, since what has changed after it is known.
    if live.settled and not (snapshots and snapshots[0].progress == live):
        yield None, live
    yield from ((each.name, each.progress) for each in snapshots)


def find_start(client: Client) -> Start | None:
    live_tables = [table for table in client.tables() if not table.leftover]
    live = Progress.of_tables(table.progress for table in live_tables)
    if any(table.loading for table in live_tables):
        live = replace(live, settled=False)
    newest = None
    for snapshot, progress in _whole_steps(client, live):
        step = progress.step or 0
        newest = newest or Start(snapshot, step, None)
        if not SavedState.is_kept(source := FleetSource.of(client, snapshot)):
            break  # a run that never meant to resume, which no older snapshot stands in for
        # A step that has the ranks' state beats a later one that lacks it.
        if saved := SavedState.find(source, step):
            return Start(snapshot, step, saved.world_size)
    if newest or not live_tables:
        return newest
    if live.run.startswith(FIRST_RUN) and not live.step:
        _log.warning("the last run of model %r died before its first step", client.model)
        return None
    raise NotReadyError(
        f"model {client.model!r} on {client.address} has no whole step to resume from: its last "
        f"run stopped in mid-stream at step {live.step}, and left no whole snapshot. To go on from "
        "rows of mixed steps, use restore(accept_unsettled=True) and attach(); to start afresh, "
        "give another model_name or drop its tables"
    )
