"""Choosing the version that `restore` reads, and where, alike on every rank."""

import logging
import os
from contextlib import ExitStack

from ps_client import Client
from ps_client.backup.combined import with_backup
from ps_client.backup.source import BackupSource
from ps_client.backup.stand_in import backup_url, is_withdrawn, shards_can_serve, without_waiting
from ps_client.backup.standing import Standing, compare
from ps_client.snapshots.history import history_of
from ps_client.sources.fleet import open_fleet, snapshot_name
from ps_client.sources.source import Source
from ps_core.errors import NotFoundError, UnavailableError
from trainer_hooks.base.ranks import Ranks

_log = logging.getLogger(__name__)


def open_agreed(
    client: Client,
    snapshot: str | None,
    label: str | None,
    backup: "str | os.PathLike[str] | None",
    ranks: Ranks,
    cleanup: ExitStack,
) -> Source:
    """The first rank chooses for all, since a label may move and a backup land at any moment."""
    if url := backup_url(backup):
        choose = _given_backup if backup else _default_backup

        def stand_in() -> str | None:
            if ranks.rank or not (found := choose(client, url, snapshot, label)):
                return None
            _log.warning("the shards cannot give what is to be restored, so %s is read", found)
            return found.snapshot

        if name := ranks.gather(ranks.patiently(stand_in))[0]:
            return ranks.patiently(lambda: BackupSource.open(url, client.model, name))
    if label is not None:
        target = ranks.together(lambda: ranks.rank or snapshot_name(client, snapshot, label))
        snapshot = ranks.gather(target)[0]
    fleet = ranks.together(lambda: cleanup.enter_context(open_fleet(client, snapshot)))
    return ranks.patiently(lambda: with_backup(fleet, url))


def _given_backup(
    client: Client, url: str, snapshot: str | None, label: str | None
) -> BackupSource | None:
    """The backup that the caller named, unless the shards have gone on from it and can serve."""
    if found := without_waiting(client, url, snapshot, label):
        return found
    try:
        history = history_of(client)
    except UnavailableError:
        return BackupSource.open(url, client.model, snapshot, label)
    is_listed = snapshot is None or snapshot in history.snapshots
    if is_listed and shards_can_serve(client, history, snapshot, label):
        newest = BackupSource.open(url, client.model).backup
        if compare(client, newest, history) is Standing.CONTINUES:
            return None
    return BackupSource.open(url, client.model, snapshot, label)


def _default_backup(
    client: Client, url: str, snapshot: str | None, label: str | None
) -> BackupSource | None:
    """The backup at `PS_BACKUP`, but only if the shards answer that they have lost the version."""
    if shards_can_serve(client, history := history_of(client), snapshot, label):
        return None
    try:
        found = BackupSource.open(url, client.model, snapshot, label)
    except NotFoundError:
        return None  # so that the shards say what they lack
    return None if is_withdrawn(found, history, snapshot, label) else found
