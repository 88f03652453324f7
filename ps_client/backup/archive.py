"""`Archive`: the backups of one model, and the two ways in which they change.

Backups are numbered. One that builds on N may commit only by creating the manifest N + 1, so of two
at once exactly one succeeds, and it has built on the newest. Retention never deletes the newest,
and so never a part that a backup under way will come to name. Each part bears the number that its
writer aims for. Once that number is taken, a part that its manifest does not name never will be.
No lock or clock has a say in any of this.

A URL holds the archive of one model itself, and those of any others in folders under `models/`.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ps_client.backup.manifest import FILE_KEY, Backup, SavedSnapshot
from ps_client.backup.stores import ObjectStore, open_store
from ps_client.snapshots.history import LATEST
from ps_core.errors import CorruptionError, InvalidInputError, NotFoundError
from ps_core.names import check_snapshot_or_label

logger = logging.getLogger(__name__)

MANIFEST_KEY = re.compile(r"manifests/([0-9]{10})\.json")
_INDEX_KEY = re.compile(r"index/[A-Za-z0-9_-]+")
_SHOWN = 5


class NoBackupError(NotFoundError):
    """The store has answered, and it holds no backup of the model."""


@dataclass(frozen=True)
class Retention:
    count: int = 3
    """How many backups stay, and how many recent snapshots each holds."""
    seconds: float = 3600.0
    """How long a superseded backup stays, since somebody may still be reading it."""


class Archive:
    def __init__(self, url: str, patience: float = 60.0) -> None:
        self.store = open_store(url, patience)
        self.url = self.store.url
        self._index: ObjectStore | None = None
        """Where its model is listed, if it is one of several at a URL."""

    @staticmethod
    def of_model(
        url: str, model: str, patience: float = 60.0, *, shared: bool = False
    ) -> "Archive":
        """Where the model's backups are or, if it has none, where they will be.

        That is the URL itself, unless it holds other models or is meant to be `shared` with them.
        """
        root = Archive(url, patience)
        own = Archive(f"{url.rstrip('/')}/models/{_folder_name(model)}", patience)
        own._index = root.store
        if own.numbers():
            return own
        if root.numbers():
            return root if root.model() in (model, None) else own
        return own if shared or root.store.entries("index") else root

    @staticmethod
    def of_sole_model(url: str, patience: float = 60.0) -> "Archive":
        """For a reader that names no model: the archive at the URL itself, or the only one."""
        root = Archive(url, patience)
        if root.numbers() or not (models := models_at(url, patience)):
            return root
        if len(models) > 1:
            raise InvalidInputError(
                f"{root.url!r} holds {len(models)} models, such as "
                f"{', '.join(map(repr, models[:_SHOWN]))}; name one with --model, or give the URL "
                "that `ps-inspect backups` shows for it"
            )
        return Archive.of_model(url, models[0], patience)

    def model(self) -> str | None:
        """The name of the archive's model, or None if no manifest can be read."""
        with suppress(NoBackupError):
            return next((b.model for _, b in self.newest_first() if isinstance(b, Backup)), None)
        return None

    def numbers(self) -> list[int]:
        """The numbers of the backups, oldest first."""
        matches = map(MANIFEST_KEY.fullmatch, self.store.entries("manifests"))
        return sorted(int(match[1]) for match in matches if match)

    def newest_number(self) -> int:
        return max(self.numbers(), default=0)

    def read(self, number: int) -> Backup:
        key = _key(number)
        backup = Backup.decode(bytes(self.store.read(key)), self.store.where(key))
        if backup.number != number:
            raise CorruptionError(f"{self.store.where(key)} is a copy of backup {backup.number}")
        return backup

    def newest_first(self) -> Iterator[tuple[int, Backup | CorruptionError]]:
        if not (numbers := self.numbers()):
            raise NoBackupError(
                f"{self.url!r} holds no whole backup; check the URL and the model's name, or run "
                "`ps-inspect backup`"
            )
        for number in reversed(numbers):
            try:
                yield number, self.read(number)
            except CorruptionError as error:
                yield number, error
            except NotFoundError:  # it has just expired
                continue

    def newest(self) -> Backup:
        """The newest backup. Raises if it is damaged, since an older one may lack a rollback."""
        for _, found in self.newest_first():
            if isinstance(found, Backup):
                return found
            raise CorruptionError(
                f"{found}; `ps-inspect backups` lists others, and --snapshot chooses one"
            )
        return self.newest()  # all that were listed have expired, so there is a newer one

    def find(
        self, snapshot: str | None = None, label: str | None = None
    ) -> tuple[Backup, SavedSnapshot]:
        """The snapshot of that name or label, or else the newest backup's main one."""
        check_snapshot_or_label(snapshot, label)
        if snapshot is not None:
            return self._find_named(snapshot)
        backup = self.newest()
        if label is None and (backup.chosen or not backup.info(backup.main).abandoned):
            return backup, backup.main
        found = backup.history.labels.get(label or LATEST)
        if found is None or found.snapshot not in backup.history.snapshots:
            known = ", ".join(repr(each.name) for each in backup.snapshots[-_SHOWN:])
            why = "it was taken before it could follow a rollback, and " * (label is None)
            raise NotFoundError(
                f"the backup in {self.url!r} has no snapshot of the label {label or LATEST!r}: "
                f"{why}it has {known}; back up again, or name one of those"
            )
        return backup, backup.saved(found.snapshot)

    def _find_named(self, name: str) -> tuple[Backup, SavedSnapshot]:
        others: dict[str, None] = {}
        for _, found in self.newest_first():
            if isinstance(found, CorruptionError):
                logger.warning("%s", found)
            elif name in found.history.snapshots:
                return found, found.saved(name)
            else:
                others |= dict.fromkeys(reversed(found.history.snapshots))
        known = ", ".join(map(repr, list(others)[:_SHOWN])) or "none"
        raise NotFoundError(f"{self.url!r} has no backup of snapshot {name!r}; it has {known}")

    def commit(self, backup: Backup) -> bool:
        """Store the manifest. Returns False if another writer has taken its number."""
        if self._index and backup.number == 1:
            name = memoryview(backup.model.encode())
            self._index.create(f"index/{_folder_name(backup.model)}", name)
        # The number is free again once so many have come first that it has expired.
        is_next = self.newest_number() == backup.number - 1
        return is_next and self.store.create(_key(backup.number), memoryview(backup.encode()))

    def prune(self, retention: Retention) -> None:
        """Delete the backups that have expired, and then the parts that none can come to name."""
        entries = self.store.entries("manifests")
        numbers = sorted(int(m[1]) for m in map(MANIFEST_KEY.fullmatch, entries) if m)
        times, first = [entries[_key(number)].time for number in numbers], 0
        while first < len(numbers) - retention.count:
            if retention.seconds and times[-1] - times[first + 1] < retention.seconds:
                break
            first += 1
        drafts = [
            key
            for key in entries
            if (match := MANIFEST_KEY.match(key)) and key.endswith(".partial")
            if int(match[1]) <= numbers[-1]
        ]
        self.store.delete([*map(_key, numbers[:first]), *drafts])
        try:
            # A backup names only its own parts and its forerunner's, so these two speak for all.
            oldest, newest = self.read(numbers[first]), self.read(numbers[-1])
        except NotFoundError:  # another is pruning, and has come further
            return
        except CorruptionError as error:
            logger.warning("%s; no part is deleted until it has expired", error)
            return
        named = {part.path for part in (*oldest.files, *newest.files)}
        self.store.delete(
            [
                key
                for key in self.store.entries("parts")
                if (match := FILE_KEY.match(key)) and key not in named
                if int(match[1]) <= oldest.number or int(match[1]) == newest.number
            ]
        )


def models_at(url: str, patience: float = 60.0) -> list[str]:
    """The models that have backups at the URL, or whose first backup is being committed."""
    root = Archive(url, patience)
    keys = filter(_INDEX_KEY.fullmatch, root.store.entries("index"))
    names = [bytes(root.store.read(key)).decode(errors="replace") for key in keys]
    return sorted({*names, *filter(None, [root.model()])})


def holds_backups(folder: Path) -> bool:
    """True if the folder has backups, or the parts of a first backup that was cut short."""
    found = chain(folder.glob("manifests/*.json"), folder.glob("parts/*.parquet*"))
    keys = (f"{path.parent.name}/{path.name}" for path in found)
    own = any(MANIFEST_KEY.match(key) or FILE_KEY.match(key) for key in keys)
    return own or any(map(holds_backups, folder.glob("models/*/")))


def _folder_name(model: str) -> str:
    """Safe in any file system and any URL. The hash keeps apart the names that look alike here."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", model)[:64]
    return f"{readable}-{hashlib.sha256(model.encode()).hexdigest()[:12]}"


def _key(number: int) -> str:
    return f"manifests/{number:010}.json"
