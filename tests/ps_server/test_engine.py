"""The engine as a state machine, against a dictionary."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from ps_core.arrays import MAX_ID, MIN_ID
from ps_core.batch import RowBatch
from ps_core.placement import Placement
from ps_core.schema import TableSchema
from ps_server.engine.directory import DataDirectory
from ps_server.engine.engine import Engine, EngineOptions
from ps_server.engine.lookup import Gathering, Plan
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from ps_server.state.entries import StoredTable

DIM = 4
IDS = [MIN_ID, -1, *range(8), MAX_ID]
some_ids = st.lists(st.sampled_from(IDS), max_size=6).map(lambda ids: np.array(ids, np.int64))
columns = st.sampled_from([(0, 4), (0, 4), (0, 2), (2, 4), (0, 3), (3, 4)])


class EngineMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.cells = {}
        """By id and column, the step that wrote it, which is also its value."""
        self.step = 0
        self.open()
        self.apply(lambda catalog: tables.create(catalog, "m", TableSchema("t", DIM)))
        self.changed = {}
        """By id, the log record that last changed it."""

    @property
    def table(self):
        return self.engine.live.catalog.model("m").find("t")

    def apply(self, plan):
        return self.engine.committer.apply(plan).result()

    def open(self):
        self.directory = DataDirectory(self.folder, Placement(), 0)
        self.engine = Engine(self.directory, EngineOptions(cache_bytes=8192, log_bytes=8192))

    def close(self):
        self.engine.close()
        self.directory.close()

    def teardown(self):
        self.close()
        shutil.rmtree(self.folder)

    @rule(ids=some_ids, span=columns)
    def a_slice_alone(self, ids, span):
        self.commit([(ids, ids[:0], span)], slices_alone=True)

    @rule(
        changes=st.lists(st.tuples(some_ids, some_ids, columns), min_size=1, max_size=3),
        slices_alone=st.booleans(),
    )
    def commit(self, changes, slices_alone=False):
        boundaries = [column for *_, span in changes for column in span]
        table = StoredTable(tables.with_boundaries(self.table.entry, boundaries))
        edits = RowEdits(self.engine.live.lookup, slices_alone=slices_alone)
        for ids, deleted, (start, stop) in changes:
            self.step += 1
            rows = np.full((len(ids), stop - start), self.step, np.float32)
            edits.put(table, RowBatch(ids, rows, np.full(len(ids), self.step), column=start), 1)
            edits.delete(table, deleted, (start, stop))
            for column in range(start, stop):
                self.cells |= {(i, column): self.step for i in ids.tolist()}
                self.cells |= {(i, column): None for i in deleted.tolist()}
        commit = Commit(blocks=edits.blocks)
        commit.stored.tables.append(table.entry)
        position = self.apply(lambda _: commit).position
        self.changed |= {i: position for change in changes for i in [*change[0], *change[1]]}

    @rule()
    def write_back(self):
        self.engine.committer.write_back_all()

    @rule()
    def restart(self):
        self.close()
        self.open()

    @rule(write_backs=st.integers(0, 3), ids=some_ids)
    def a_page_is_of_one_moment_whatever_is_written_during_its_read(self, write_backs, ids):
        live, read, turns = self.engine.live, self.engine.cold.page, iter([write_backs])

        def interrupted(*arguments):
            page = read(*arguments)
            for _ in range(next(turns, 0)):
                self.write_back()
                self.commit([(ids[1:], ids[:1], (0, DIM))])
            return page

        with mock.patch.object(self.engine.cold, "page", interrupted):
            catalog, page = live.page(self.table.rows, MIN_ID, MAX_ID, 100)
        assert catalog.position == live.catalog.position
        assert self.whole_rows(page.ids, page.records) == self.expected()

    def expected(self):
        rows = [(i, [self.cells.get((i, column)) for column in range(DIM)]) for i in IDS]
        return [(i, row) for i, row in rows if None not in row]

    def whole_rows(self, ids, records):
        layout = self.table.rows.layout
        batch = layout.to_batch(ids, records, layout.columns)
        assert batch.steps.tolist() == batch.rows.min(axis=1).tolist()
        return list(zip(batch.ids.tolist(), batch.rows.tolist(), strict=True))

    def gathered(self):
        rows = Gathering(Plan([self.table]), np.array(IDS), [len(IDS)], "exact", None)
        if not self.engine.live.gather_hot(rows, None):
            self.engine.live.gather(rows, None)
        values = rows.values.view(np.float32).reshape(-1, DIM).tolist()
        return [(i, row) for i, row, step in zip(IDS, values, rows.steps, strict=True) if step >= 0]

    @invariant()
    def lookups_and_pages_agree_with_the_dictionary(self):
        live, space, expected = self.engine.live, self.table.rows, self.expected()
        assert self.whole_rows(np.array(IDS), live.lookup(space, np.array(IDS))) == expected
        assert self.gathered() == expected
        scanned, first = [], MIN_ID
        while first is not None:
            _, page = live.page(space, first, MAX_ID, 3)
            assert len(page.ids) <= 3
            scanned += self.whole_rows(page.ids, page.records)
            first = page.next
        assert scanned == expected

    @invariant()
    def the_changed_ids_since_any_record_are_exact(self):
        head = self.engine.live.catalog.position
        for since in range(1, head + 1):
            ids, following = self.engine.changed_ids(self.table, since, head, MIN_ID, MAX_ID)
            assert ids.tolist() == sorted(i for i, at in self.changed.items() if at > since)
            assert following is None


TestEngine = EngineMachine.TestCase
TestEngine.settings = settings(max_examples=12, stateful_step_count=25)
