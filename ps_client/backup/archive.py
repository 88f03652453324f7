"""`Archive`: the backups at one URL, and the two ways in which it changes.

Backups are numbered. One that builds on N may commit only by creating the manifest N + 1, so of two
at once exactly one succeeds, and it has built on the newest. Retention never deletes the newest,
and so never a part that a backup under way will come to name. Each part bears the number that its
writer aims for. Once that number is taken, a part that its manifest does not name never will be.
No lock or clock has a say in any of this.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ps_client.backup.manifest import FILE_KEY, Backup
from ps_client.backup.stores import open_store
from ps_core.errors import CorruptionError, NotFoundError

logger = logging.getLogger(__name__)

MANIFEST_KEY = re.compile(r"manifests/([0-9]{10})\.json")
_SHOWN = 5


@dataclass(frozen=True)
class Retention:
    count: int = 3
    seconds: float = 3600.0
    """For which a backup stays once there is a newer one, as somebody may be reading it."""


class Archive:
    def __init__(self, url: str, patience: float = 60.0) -> None:
        self.store = open_store(url, patience)
        self.url = self.store.url

    def numbers(self) -> list[int]:
        """Oldest first."""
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
            raise NotFoundError(
                f"{self.url!r} holds no whole backup; check the URL, or run `ps-inspect backup`"
            )
        for number in reversed(numbers):
            try:
                yield number, self.read(number)
            except CorruptionError as error:
                yield number, error
            except NotFoundError:  # it has just expired
                continue

    def find(self, snapshot: str | None = None) -> Backup:
        """The newest backup, or the newest of that snapshot. An older never stands in unasked."""
        others = []
        for _, found in self.newest_first():
            if isinstance(found, Backup):
                if snapshot in (None, found.snapshot):
                    return found
                others.append(repr(found.snapshot))
            elif snapshot is None:
                raise CorruptionError(
                    f"{found}; `ps-inspect backups` lists others, and --snapshot chooses one"
                )
            else:
                logger.warning("%s", found)
        known = ", ".join(others[:_SHOWN]) or "none"
        raise NotFoundError(f"{self.url!r} has no backup of snapshot {snapshot!r}; it has {known}")

    def commit(self, backup: Backup) -> bool:
        """False if another has come first."""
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


def holds_backups(folder: Path) -> bool:
    """Or the parts of a first one that was killed, which must not pass for a table."""
    found = chain(folder.glob("manifests/*.json"), folder.glob("parts/*.parquet*"))
    keys = (f"{path.parent.name}/{path.name}" for path in found)
    return any(MANIFEST_KEY.match(key) or FILE_KEY.match(key) for key in keys)


def _key(number: int) -> str:
    return f"manifests/{number:010}.json"
