"""Mirroring models again and again, and the metrics that say how that goes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from ps_client import Client
from ps_client.snapshots.history import listing_versions
from ps_client.sources import residence
from ps_client.sources.source import Meter
from ps_core.backoff import backoff
from ps_core.errors import PSError
from ps_core.logs import Throttle
from ps_core.metrics import StatsCollector
from ps_tools.mobility.mirror import Mirror, Update

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_LIST_SECONDS = 5.0
_RECHECK_SECONDS = 30.0
"""How often a copy is checked while its source stands still. A shard of it may have been lost."""

_metrics = StatsCollector(
    "ps_mirror",
    ("model",),
    {
        "snapshots": "Snapshots copied.",
        "rows": "Rows and deletes sent.",
        "errors": "Passes that failed.",
    },
    {"lag_seconds": "For how long the copy has been known to lack something, or 0."},
)


@dataclass
class _Watched:
    model: str
    source: Client
    mirror: Mirror
    cleanup: ExitStack
    snapshots: int = 0
    errors: int = 0
    versions: list[int] | None = None
    """The versions of the source's snapshot listings when they were last mirrored."""
    behind_since: float | None = None
    checked_at: float = 0.0
    retry_at: float = 0.0
    pauses: Iterator[float] = field(default_factory=lambda: backoff(0.5, 30.0))

    @property
    def rows(self) -> int:
        return self.mirror.replicator.rows_sent

    @property
    def lag_seconds(self) -> float:
        since = self.behind_since
        return 0 if since is None else time.monotonic() - since

    def catch_up(self) -> Update | None:
        """One pass, if the source has changed or a check is due."""
        began = time.monotonic()
        try:
            versions = listing_versions(self.source)
            if versions == self.versions and began < self.checked_at + _RECHECK_SECONDS:
                return None
            self.behind_since = self.behind_since or began
            update = self.mirror.update()
        except PSError:
            self.errors, self.versions = self.errors + 1, None
            self.behind_since = self.behind_since or began
            self.retry_at = time.monotonic() + next(self.pauses)
            raise
        self.versions, self.checked_at, self.behind_since = versions, began, None
        self.snapshots, self.pauses = self.snapshots + len(update.copied), backoff(0.5, 30.0)
        return update


def watch(
    source: Client, target: Client, models: Callable[[], list[str]], meter: Meter
) -> Iterator[Update]:
    """Yield each update for ever. A failure is logged and tried again, and stops no other model."""
    watched: dict[str, _Watched] = {}
    warnings, listed_at = Throttle(), -_LIST_SECONDS
    try:
        while True:
            if time.monotonic() >= listed_at + _LIST_SECONDS:
                listed_at = time.monotonic()
                try:
                    _watch_only(watched, models(), source, target, meter)
                except PSError as error:
                    if not error.transient:
                        raise
                    if warnings.allows():
                        logger.warning("the models cannot be listed: %s", error)
            for each in (each for each in watched.values() if time.monotonic() >= each.retry_at):
                try:
                    if update := each.catch_up():
                        yield update
                except PSError as error:
                    if warnings.allows(each.model):
                        logger.warning("model %r is not mirrored for now: %s", each.model, error)
            time.sleep(_POLL_SECONDS)
    finally:
        _watch_only(watched, [], source, target, meter)


def _watch_only(
    watched: dict[str, _Watched], models: list[str], source: Client, target: Client, meter: Meter
) -> None:
    for model in watched.keys() - set(models):
        watched.pop(model).cleanup.close()
    for model in (model for model in models if model not in watched):
        cleanup = ExitStack()
        here = cleanup.enter_context(residence.for_model(source, model))
        there = cleanup.enter_context(residence.staying(target, model))
        watched[model] = new = _Watched(model, here, Mirror(here, there, meter), cleanup)
        cleanup.callback(_metrics.publish(lambda new=new: new))  # type: ignore[misc]
