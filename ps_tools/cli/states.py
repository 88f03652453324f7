"""Chooses the state of a model that a command reads, and the baseline to compare it with."""

from typing import Annotated

from typer import Option

from ps_client import SnapshotInfo, TableInfo
from ps_client.snapshots.history import history_of
from ps_client.sources.fleet import FleetSource, open_fleet, snapshot_name
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation

Since = Annotated[
    str | None,
    Option(
        metavar="SNAPSHOT",
        help="A snapshot or label to compare with. By default production, or the snapshot before.",
    ),
]

PRODUCTION = "production"


class States:
    """A model's snapshots and labels as they were at one moment, and ways to read them."""

    def __init__(self, invocation: Invocation) -> None:
        self.client = invocation.connect_for_long()
        self.listing = history_of(self.client)
        self._cleanup = invocation.cleanup

    def chosen(self, snapshot: str | None, label: str | None) -> SnapshotInfo | None:
        """What `--snapshot` or `--label` names. None is the live model."""
        if label is not None and snapshot is None:
            return self.listing.labelled(label)
        name = snapshot_name(self.client, snapshot, label)
        return None if name is None else self.listing.complete(name)

    def baseline(self, since: str | None, state: SnapshotInfo | None) -> SnapshotInfo | None:
        """What `--since` names, else production, else the last snapshot before `state`, if any."""
        if since is not None:
            return self.listing.named(since)
        if PRODUCTION in self.listing.labels:
            return self.chosen(None, PRODUCTION)
        earlier = [each for each in self.up_to(state) if each.complete and each != state]
        return earlier[-1] if earlier else None

    def up_to(self, state: SnapshotInfo | None) -> list[SnapshotInfo]:
        """The snapshots that `state`, or the live model if None, descends from. Oldest first."""
        history = self.listing
        if state is None:
            return [each for each in history.snapshots.values() if not each.abandoned]
        return [each for each in history.snapshots.values() if history.descends_from(state, each)]

    def open(self, state: SnapshotInfo | None, *, optimizer_state: bool = False) -> FleetSource:
        """Open the state with a lease, so that it does not expire before the command ends."""
        source = self._cleanup.enter_context(open_fleet(self.client, name_of(state)))
        return source if optimizer_state else source.without_state()


def name_of(state: SnapshotInfo | None) -> str | None:
    return state.name if state else None


def warn_if_loading(table: TableInfo) -> None:
    if table.loading:
        output.warn(f"table {table.name!r} is loading, so rows may be missing or out of date")
