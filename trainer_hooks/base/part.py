"""The extension point: how a module or a TorchRec kernel hands its tables to a stream.

A `Streamable` gets a `Binding`, which says what its tables are called, which regions of them this
rank holds and which step it is. It answers with one `Part` for each region. Streaming, `verify` and
`restore` need nothing else.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ps_client.row_source import RowSource
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.schema import Columns, Kind, StateField, TableSchema
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions, allows_non_finite

TRAINER_STATE = "trainer_state"
"""The table of what `resume` needs besides the model. Related tables have this name as a prefix."""


class Part(RowSource, Protocol):
    """One rank's part of a table. All ids are global.

    `read` runs on the writer's threads. Inside `with clock.reading() as step`, it sees no
    half-made update and knows its rows' step.

    If its ids are unbounded, it also needs `clear(step)`, which deletes every row for `restore`.
    """

    def take_dirty(self) -> Ids:
        """The ids changed, created or deleted since the last call, in any order.

        The streaming thread calls it beside training. An id counts once a later `read` would see
        its change. Nothing is taken before the stream starts, nor after it fails.
        """

    def write(self, batch: RowBatch) -> None:
        """Set rows of this part's ids and columns, for `restore`. They need not become dirty.

        `batch.state` holds all the schema's state fields, or none. Its arrays may be read-only.
        """


@runtime_checkable
class DynamicPart(Part, Protocol):
    """A part whose `schema.num_rows` is None: rows come and go, and any int64 is an id."""

    def clear(self, step: int) -> None:
        """Delete every row. `restore` then writes those of `step`."""


@runtime_checkable
class CachedPart(Protocol):
    """A part that has a cache to report in stats and metrics."""

    def cache_counts(self) -> tuple[int, int]:
        """Hits and misses so far. Any thread may ask."""


def take_all(parts: Iterable[Part]) -> Iterator[tuple[Part, Ids]]:
    """Each part with its `take_dirty()`. Parts on a GPU all start before the first one waits."""
    takes = [(p, p.start_take() if hasattr(p, "start_take") else p.take_dirty) for p in parts]
    return ((part, take()) for part, take in takes)


def before_full_send(part: Part) -> None:
    """Tell a part that its changes so far are about to be sent. Only the streaming thread may."""
    if hasattr(part, "before_full_send"):
        part.before_full_send()


@dataclass(frozen=True)
class Region:
    """Where one of a TorchRec kernel's tables lies in the whole table."""

    table: str
    num_rows: int
    """Of the whole table, as is `dim`."""
    dim: int
    rows: range
    """Its global ids under TorchRec's usual routing: local id `i` is `rows[i]`."""
    columns: Columns


@dataclass(frozen=True)
class Binding:
    """What a stream, or `restore`, tells a module when it asks for the module's parts."""

    clock: StepClock
    options: StreamOptions
    cleanup: ExitStack
    """Unwound when the parts are no longer wanted: `cleanup.callback(handle.remove)`."""
    resend: Callable[[Iterable[Part]], None] = lambda parts: None
    """Has these parts sent in full again, as after loading a checkpoint into them."""
    watch: bool = True
    """False for `restore`, which never takes dirty ids. Then add no hooks, and leave alone
    whatever a running stream was given. If the restore fails, `cleanup` unwinds with its error."""
    prefix: str = ""
    """What comes before a table's own name in its name on the server."""
    shards: tuple[Region, ...] = ()
    """For a TorchRec kernel, one for each of `config.embedding_tables`. Otherwise empty."""
    skipped: frozenset[str] = frozenset()
    """Tables that are not streamed. Their parts are ignored, so mark nothing for them."""

    def schema(
        self,
        table: str,
        dim: int,
        dtype: Any,
        num_rows: int | None = None,
        *,
        state: Sequence[StateField] = (),
        kind: Kind = "embedding",
        **fields: Any,
    ) -> TableSchema:
        """The schema of a whole table, with `state` only if the user asked for optimizer state."""
        name = self.prefix + table
        return TableSchema(
            name,
            dim,
            dtype,
            num_rows,
            kind=kind,
            state=tuple(state) if self.options.optimizer_state else (),
            allow_non_finite=allows_non_finite(self.options, name),
            **fields,
        )


@runtime_checkable
class Streamable(Protocol):
    """An `nn.Module` anywhere in a model, or a TorchRec kernel, that describes its own tables.

    Nothing inside it is searched or streamed otherwise. It calls `binding.clock.backward()` in each
    backward pass. A module that runs a stream of its own keeps it in an attribute `stream`, where
    `attach` finds it.
    """

    def table_parts(self, binding: Binding) -> Sequence[Part]:
        """This rank's parts. `attach` and `restore` call it on the training thread."""
