"""Moving a data directory from format 1 or 2, where one RocksDB held all models, to format 3.

A model's rows in an old RocksDB, the live one or a snapshot's, are a *version* of that model. A
version that has its RocksDB almost to itself keeps the files as they are. The others are rewritten
by `splitting`. Each step ends in a rename, and a start goes on after the last step that it finds.
"""

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ps_core import keys
from ps_core.arrays import MIN_ID
from ps_core.errors import CorruptionError
from ps_core.files import rename_durably, sync_path
from ps_server.engine import splitting
from ps_server.engine.catalog_file import of_model, read_catalog, write_catalog, written_checkpoint
from ps_server.engine.cold import ColdRows, Span, table_span
from ps_server.engine.directory import CATALOG, DataDirectory, model_key
from ps_server.engine.errors import storage_error
from ps_server.engine.log import Segment, read_record
from ps_server.engine.splitting import Version
from ps_server.state.commit import Commit
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

_FOREIGN_SHARE = 0.01
"""A RocksDB is not rewritten to rid it of other models' rows that are less of it than this."""


def migrate(directory: DataDirectory, segments: list[Segment]) -> None:
    """Bring a prepared directory to format 3, which a new one reaches with an empty catalog."""
    try:
        if not directory.catalog.exists():
            _store_catalog(directory, written_checkpoint(directory), directory.catalog)
        if (directory.rows / "CURRENT").exists():
            directory.migration.mkdir(exist_ok=True)
            rename_durably(directory.rows, directory.migration / "rows")
            directory.prepare()
        if directory.migration.exists():
            logger.info("migrating to format 3; this goes on where it stopped if it is interrupted")
            _Migration(directory, segments).run()
    except OSError as error:
        raise storage_error(error) from None


def _store_catalog(directory: DataDirectory, checkpoint: pb.Checkpoint, path: Path) -> None:
    write_catalog(draft := directory.new_scratch_path(), checkpoint)
    rename_durably(draft, path)


class _Migration:
    def __init__(self, directory: DataDirectory, segments: list[Segment]) -> None:
        self._directory = directory
        self._segments = segments
        self._written = read_catalog(directory.catalog)
        self._old_rows = directory.migration / "rows"
        self._pieces = directory.migration / "pieces"
        """Exists once each version has either kept its files or been left to be rewritten."""

    def run(self) -> None:
        directory = self._directory
        if not self._pieces.exists():
            for version in self._waiting_models():
                self._review_model(version)
            for folder in sorted(directory.snapshots.iterdir()):
                if not ((folder / CATALOG).exists() or self._waiting_catalog(folder).exists()):
                    self._review_snapshot(folder)
            self._pieces.mkdir()
            sync_path(directory.migration)
        models, snapshots = self._waiting_models(), self._waiting_snapshots()
        splitting.split([*models, *snapshots], self._pieces, directory)
        for version in models:
            rename_durably(self._assemble(version), directory.rows / model_key(version.model))
        for version in snapshots:
            draft, folder = self._assemble(version), version.rows.parent
            if version.rows.exists():
                shutil.rmtree(directory.discard(version.rows))
            rename_durably(draft, version.rows)
            rename_durably(self._waiting_catalog(folder), folder / CATALOG)
        shutil.rmtree(directory.discard(directory.migration))

    def _assemble(self, version: Version) -> Path:
        splitting.assemble(version, self._pieces, draft := self._directory.new_scratch_path())
        return draft

    # The live rows

    def _waiting_models(self) -> list[Version]:
        """The live models that have no folder yet."""
        tables = defaultdict(set)
        for table in (*self._written.entries.tables, *self._restored_tables()):
            tables[table.model].add(table.id)
        return [
            Version(f"live-{model_key(name)}", name, self._old_rows, self._written.position, ids)
            for name, ids in sorted(tables.items())
            if not (self._directory.rows / model_key(name)).exists()
        ]

    def _restored_tables(self) -> Iterator[pb.Table]:
        """The tables that only the log lists, although a rollback has put their rows in RocksDB."""
        for segment in self._segments:
            if segment.last > self._written.position:
                with segment.path.open("rb") as file:
                    for position in range(segment.first, segment.last + 1):
                        commit = Commit.decode(read_record(file, position, self._directory.seed))
                        for table in commit.stored.tables:
                            if table.restored and table.created > self._written.position:
                                yield pb.Table(id=table.id, model=table.model)

    def _review_model(self, version: Version) -> None:
        """Give a model the old files, unless its rows are to be rewritten."""
        own = version.tables | _dropped_tables(self._written, version.model)
        with splitting.reading(version.rows) as rows:
            if _is_worth_rewriting(rows, version, own):
                return
            foreign = [span for span in _other_spans(own) if _exceeds(rows, [span], 0)]
        draft = self._directory.new_scratch_path()
        shutil.copytree(version.rows, draft, copy_function=_link_or_copy)
        if foreign:
            with splitting.building(draft) as rows:
                rows.delete(foreign)
                rows.flush()
        rename_durably(draft, self._directory.rows / model_key(version.model))

    # Snapshots

    def _waiting_catalog(self, folder: Path) -> Path:
        """Where a snapshot's catalog is kept until its rows have been rewritten."""
        return self._directory.migration / f"{folder.name}.{CATALOG}"

    def _waiting_snapshots(self) -> list[Version]:
        return [
            _snapshot_version(folder, read_catalog(self._waiting_catalog(folder)))
            for folder in sorted(self._directory.snapshots.iterdir())
            if not (folder / CATALOG).exists() and self._waiting_catalog(folder).exists()
        ]

    def _review_snapshot(self, folder: Path) -> None:
        """Store a snapshot's catalog: in its folder if it keeps its files, or else to wait."""
        target = folder / CATALOG
        try:
            if not (folder / "rows" / "CURRENT").exists():
                raise CorruptionError("it has no rows")
            with splitting.reading(folder / "rows") as rows:
                checkpoint = rows.load_checkpoint()
                if not checkpoint.position:
                    raise CorruptionError("it has no catalog")
                if model := _model_of_snapshot(folder, checkpoint):
                    checkpoint = of_model(checkpoint, model)
                    version = _snapshot_version(folder, checkpoint)
                    own = version.tables | _dropped_tables(checkpoint, model)
                    if _is_worth_rewriting(rows, version, own):
                        target = self._waiting_catalog(folder)
        except CorruptionError as error:
            logger.error("the snapshot in %r is damaged, and stays so: %s", str(folder), error)
        else:
            _store_catalog(self._directory, checkpoint, target)


def _model_of_snapshot(folder: Path, checkpoint: pb.Checkpoint) -> str | None:
    """None if `snapshot.json` is damaged. The snapshot then keeps all that it has."""
    try:
        model = json.loads((folder / "snapshot.json").read_bytes())["model"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return next((table.model for table in checkpoint.entries.tables if table.model == model), None)


def _snapshot_version(folder: Path, checkpoint: pb.Checkpoint) -> Version:
    """`checkpoint` has one model's entries only."""
    tables = checkpoint.entries.tables
    ids = {table.id for table in tables}
    return Version(folder.name, tables[0].model, folder / "rows", checkpoint.position, ids)


def _dropped_tables(checkpoint: pb.Checkpoint, model: str) -> set[int]:
    return {t.id for t in checkpoint.entries.dropped if t.model == model and not t.freed}


def _link_or_copy(source: str, target: str) -> None:
    """Table files never change, so RocksDBs can share them."""
    if source.endswith(".sst"):
        Path(target).hardlink_to(source)
    else:
        shutil.copyfile(source, target)


def _other_spans(tables: set[int]) -> list[Span]:
    """All the keys of rows that are not of these tables."""
    edges = [key for table in sorted(tables) for key in table_span(table)]
    edges = [keys.row_key(1, MIN_ID), *edges, splitting.END_KEY]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _count_bytes(rows: ColdRows, spans: Iterable[Span], enough: float) -> int:
    """The bytes of the rows in these spans, counted until they exceed `enough`."""
    count = 0
    for span in spans:
        for key, value in rows.scan(span):
            count += len(key) + len(value)
            if count > enough:
                return count
    return count


def _exceeds(rows: ColdRows, spans: Iterable[Span], limit: float) -> bool:
    """Whether these spans have more than `limit` bytes of rows, or may have and are damaged."""
    try:
        return _count_bytes(rows, spans, limit) > limit
    except CorruptionError:
        return True


def _is_worth_rewriting(rows: ColdRows, version: Version, own: set[int]) -> bool:
    """True if other models take a real part of the RocksDB, and all of the version can be read.

    The rewrite deletes old files as it goes, so it must not meet damage halfway. A damaged version
    keeps its files, and with them all the rows that could be read before.
    """
    spans = sorted(map(table_span, version.tables))
    allowance = _FOREIGN_SHARE * sum(file.size for file in rows.table_files())
    try:
        allowance = min(allowance, _count_bytes(rows, spans, allowance))
        if not _exceeds(rows, _other_spans(own), allowance):
            return False
        _count_bytes(rows, spans, float("inf"))
    except CorruptionError as error:
        logger.error("model %r keeps the files in %r: %s", version.model, str(version.rows), error)
        return False
    return True
