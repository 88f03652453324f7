"""`SSDEmbeddingBags`: tables of any int64 ids, trained by a fused TBE that caches a KV-DB."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any, NoReturn

import numpy as np
import torch

from ps_client.dirty import DirtyIds
from ps_client.sources.source import Source
from ps_core.arrays import MAX_ID, MIN_ID, as_ids, distinct
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import InvalidInputError, NotReadyError
from ps_core.names import resolve
from trainer_hooks.base.options import pop_stream_options, with_defaults
from trainer_hooks.base.part import Binding, Part
from trainer_hooks.ssd import ages
from trainer_hooks.ssd.cache import RESTORE_FAILED, Pin, SlotCache
from trainer_hooks.ssd.database import BLOCK_CACHE_BYTES, MAX_DIRTY_IDS, Database, TableSlice
from trainer_hooks.ssd.kvdb import StoredRows
from trainer_hooks.ssd.owner import DatabaseOwner
from trainer_hooks.ssd.part import SSDPart
from trainer_hooks.ssd.table import SSDTable
from trainer_hooks.ssd.tbe import build_tbe, checked_batch, schema_of, slot_tensors


class SSDEmbeddingBags(DatabaseOwner, torch.nn.Module):
    """Embedding tables on an SSD, behind a cache. It is called like FBGEMM's training TBE.

    It has no parameters and nothing in its `state_dict`: `save_tables` saves its rows. Use it from
    the training thread. None of its methods is a collective.

    Args:
        directory: A folder that is empty, absent, or already these tables' own.
        feature_table_map: Each feature's table number, ascending. By default, one feature a table.
        optimizer: "sgd", "adagrad" or "rowwise_adagrad", or the `EmbOptimType` of one of them.
        pooling_mode: "sum", "mean" or "none", or a `PoolingMode`.
        weights_precision: "float32" or "float16", or a torch type or `SparseType`.
        seed: A new row depends only on this seed, the table's name and the id.
        expire_every: Steps between checks for expired rows.
        shard: `(index, count)`: this module holds the ids with `uint64(id) % count == index`. With
            the flag, several shards need `group`.
        device: Where the cache is. `.to()` does not move it.
        block_cache_bytes: The size of RocksDB's cache of filters, indexes and blocks.
        enable_raw_embedding_streaming: Gives the module its own `stream`. Without the flag,
            `attach` streams the module with the rest of the model.
        options: Those of `attach`; `ps_server_port` or `res_server_port` for a server on this host;
            and FBGEMM's for the TBE, such as `learning_rate`.
    """

    def __init__(
        self,
        tables: Sequence[SSDTable],
        directory: str | PathLike[str],
        *,
        feature_table_map: Sequence[int] | None = None,
        optimizer: Any = "sgd",
        pooling_mode: Any = "sum",
        weights_precision: Any = "float32",
        seed: int = 0,
        expire_every: int = 100,
        shard: tuple[int, int] = (0, 1),
        device: str | torch.device = "cpu",
        block_cache_bytes: int = BLOCK_CACHE_BYTES,
        enable_raw_embedding_streaming: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        given = with_defaults(**pop_stream_options(options))
        streaming = given if enable_raw_embedding_streaming else None
        if not (isinstance(tables, Sequence) and all(isinstance(t, SSDTable) for t in tables)):
            raise InvalidInputError(f"tables must be a list of SSDTables, not {tables!r}")
        self.tables = tuple(tables)
        self._numbers = {table.name: number for number, table in enumerate(self.tables)}
        features = range(len(tables)) if feature_table_map is None else feature_table_map
        self._feature_tables = as_ids(features, "feature_table_map")
        self._check_arguments(seed, expire_every, shard)
        if streaming and streaming.group is None and shard[1] > 1:
            raise InvalidInputError(
                "a shard that streamed alone would remove the other shards' rows from the server; "
                "give the group of all the ranks that hold these tables"
            )
        self._expire_every = expire_every
        self._device = torch.device(device)
        tbe = build_tbe(
            self.tables,
            shard[1],
            self._device,
            optimizer=optimizer,
            pooling_mode=pooling_mode,
            weights_precision=weights_precision,
            feature_table_map=self._feature_tables.tolist(),
            **options,
        )
        # As a submodule, the cache would turn up in `state_dict`, optimizers and DDP.
        self._tbe: Any
        object.__setattr__(self, "_tbe", tbe)
        tensors = slot_tensors(tbe)
        self._schemas = [schema_of(*pair) for pair in zip(self.tables, tensors, strict=True)]
        self._watcher: tuple[Binding, dict[int, list[Part]]] | None = None
        self._lacks_rows = False

        owned = IdRange(modulus=shard[1], remainder=shard[0])
        slices = [TableSlice(schema, owned) for schema in self._schemas]
        with ExitStack() as undo:
            # No log: a crash loses the cache, and what is left is of no use without that.
            database = Database(
                directory, slices, log_writes=False, block_cache_bytes=block_cache_bytes
            )
            undo.callback(database.close)
            self._cache = SlotCache(self.tables, tensors, database, owned, int(seed))
            self._opened(streaming, self.table_parts, self.step)
            undo.pop_all()

    def _check_arguments(self, seed: int, expire_every: int, shard: tuple[int, int]) -> None:
        if not self.tables or len(self._numbers) < len(self.tables):
            raise InvalidInputError("give at least one table, and each a name of its own")
        features = self._feature_tables
        is_ascending = (np.diff(features) >= 0).all()
        if not is_ascending or distinct(features).tolist() != list(range(len(self.tables))):
            raise InvalidInputError(
                "feature_table_map must name each table's number at least once, in ascending order"
            )
        if not isinstance(seed, Integral):
            raise InvalidInputError(f"seed must be an integer, not {seed!r}")
        if not (isinstance(expire_every, Integral) and expire_every >= 1):
            raise InvalidInputError(f"expire_every must be at least 1, not {expire_every!r}")
        if not 0 <= shard[0] < shard[1]:
            raise InvalidInputError(f"shard must be (index, count), index below count, not {shard}")

    @property
    def step(self) -> int:
        """The backward passes that these tables have had, over all runs."""
        return self._cache.clock.step

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
        feature_requires_grad: torch.Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> torch.Tensor:
        """Under `no_grad` nothing is created or counted, and an unknown id has its initial row."""
        if torch.is_inference_mode_enabled():  # in which FBGEMM's CPU kernels do not run
            with torch.inference_mode(False), torch.no_grad():
                weights = None if per_sample_weights is None else per_sample_weights.clone()
                sizes = batch_size_per_feature_per_rank
                return self.forward(indices, offsets.clone(), weights, None, sizes)
        batch = checked_batch(
            indices, offsets, self._feature_tables, batch_size_per_feature_per_rank
        )
        if per_sample_weights is not None and per_sample_weights.shape != indices.shape:
            raise InvalidInputError(
                f"{len(indices)} indices need as many per_sample_weights, "
                f"not a tensor of shape {tuple(per_sample_weights.shape)}"
            )
        if self._lacks_rows:
            self._require_rows()
        training = torch.is_grad_enabled()
        if training:
            self._before_training()
        pin = self._cache.acquire(batch, self.step + 1 if training else None)
        output: torch.Tensor = self._tbe(
            torch.from_numpy(pin.slots).to(self._device),
            offsets,
            per_sample_weights,
            feature_requires_grad,
            batch_size_per_feature_per_rank,
        )
        if output.grad_fn is not None:
            # Only these hooks hold the pin, so a graph that is dropped frees its slots too.
            output.grad_fn.register_prehook(lambda _: self._before_update(pin))
            output.grad_fn.register_hook(lambda *_: self._cache.release(pin))
        return output

    def prefetch(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Start reading a coming batch's rows from disk, up to four batches ahead, and return.

        It takes no room in the cache, and changes no result.
        """
        sizes = batch_size_per_feature_per_rank
        self._cache.prefetch(checked_batch(indices, offsets, self._feature_tables, sizes))

    def set_learning_rate(self, learning_rate: float) -> None:
        self._tbe.set_learning_rate(learning_rate)

    def get(self, table: str, ids: Any) -> StoredRows:
        """Copy rows and their optimizer state, creating none."""
        ids, number = as_ids(ids), self._number(table)
        records, found = self._reader(number).records(ids)[:2]
        state = {f.name: records[f"state.{f.name}"].copy() for f in self._schemas[number].state}
        return StoredRows(records["row"].copy(), found, state)

    def scan(self, table: str) -> Iterator[RowBatch]:
        """All of a table's rows here, with their optimizer state, by ascending id."""
        number = self._number(table)
        part, first = self._reader(number), MIN_ID
        page = self._cache.database.rows[number].page_rows
        while first <= MAX_ID and len(ids := part.ids_from(first, page)):
            yield part.read(ids)
            first = int(ids[-1]) + 1

    def count(self, table: str) -> int:
        """How many rows a table has here."""
        return self._cache.count(self._number(table))

    def expire(self) -> int:
        """Delete the rows that are overdue now, as training does every `expire_every` steps."""
        tables = [number for number, table in enumerate(self.tables) if table.expires]
        expired = sum(self._cache.expire(number) for number in tables)
        self._cache.expired_at = self.step
        return expired

    def reset(self) -> None:
        """Delete every row, here and through a running stream on the server."""
        self._replace(0)

    def table_parts(self, binding: Binding) -> list[Part]:
        """For `attach` and `restore`."""
        rows = [
            SSDPart(
                self._cache,
                number,
                binding.schema(schema.name, schema.dim, schema.dtype, state=schema.state),
                binding.clock,
                partial(self._resend, number),
            )
            for number, schema in enumerate(self._schemas)
        ]
        if not binding.watch:
            binding.cleanup.push(partial(self._restored, self._cache.clearings))
            return list(rows)
        if self._watcher is not None:
            raise InvalidInputError("these tables already have a stream; close that one first")
        watched: dict[int, list[Part]] = {}
        for part in (part for part in rows if self.tables[part.table].name not in binding.skipped):
            beside = ages.parts_beside(self._cache, part, binding)
            watched[part.table] = [part, *(beside if binding.options._resumable else ())]
            self._cache.dirty_ids[part.table] = DirtyIds(MAX_DIRTY_IDS)
        self._watcher = binding, watched
        binding.cleanup.callback(self._unwatch)
        return [each for part in rows for each in watched.get(part.table, [part])]

    def extra_repr(self) -> str:
        return f"{len(self.tables)} tables in {self._cache.database}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise InvalidInputError(
            f"the tables in {self._cache.database} cannot be copied or pickled; "
            "use trainer_hooks.save_tables() and load_tables()"
        )

    def _commit(self) -> None:
        self._cache.commit()

    def _release(self) -> None:
        self._cache.close()

    def _unwatch(self) -> None:
        with self._cache.lock:
            self._watcher, self._cache.dirty_ids = None, {}
            self._cache.aged_ids, self._cache.sighted_ids = {}, {}

    def _resend(self, number: int) -> None:
        if watcher := self._watcher:
            binding, parts = watcher
            binding.resend(parts.get(number, ()))

    def _number(self, table: str) -> int:
        directory = str(self._cache.database.directory)
        return self._numbers[resolve(table, self._numbers, directory, exact=True)]

    def _reader(self, number: int) -> SSDPart:
        return SSDPart(self._cache, number, self._schemas[number], self._cache.clock)

    def _require_rows(self) -> None:
        """The rest of the model has been loaded, and must not be run with empty tables."""
        if not (self._cache.clearings or any(map(self._cache.count, range(len(self.tables))))):
            raise NotReadyError(
                "a state_dict was loaded, but it holds no rows of SSD-backed tables, and these are "
                "empty; load their rows with trainer_hooks.load_tables() or restore(), or call "
                "reset() on this module to begin with empty tables"
            )
        self._lacks_rows = False

    def _before_training(self) -> None:
        self._watch_signals()
        if watcher := self._watcher:
            watcher[0].clock.open_step.creating_rows()
        if self.step // self._expire_every != self._cache.expired_at // self._expire_every:
            self.expire()

    def _before_update(self, pin: Pin) -> None:
        if watcher := self._watcher:
            watcher[0].clock.backward()
        self._cache.begin_update(pin)

    def _replace(self, step: int, fill: Callable[[], None] = lambda: None) -> None:
        """Empty the tables. `fill` writes their rows as of `step`."""

        def fill_and_resend() -> None:
            fill()
            for number in range(len(self.tables)):
                self._resend(number)
            self._cache.resume_at(step)
            self._set_own_step()

        self._cache.replace_all(fill_and_resend)

    def _restored(self, clearings: int, failure: type[BaseException] | None, *_: object) -> None:
        """Runs when a restore ends. `clearings` is the cache's count from before it began."""
        if self._cache.clearings == clearings:
            return
        if failure is None:
            self._set_own_step()
        else:
            self._cache.distrust(RESTORE_FAILED)

    def _set_own_step(self) -> None:
        if self.stream is not None and not self.stream.closed:
            self.stream._jump_to(self.step)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._lacks_rows = self.step == 0
        super()._load_from_state_dict(*args, **kwargs)

    # For `resume`

    def _settings(self) -> dict[str, Any]:
        rate = self._tbe.get_learning_rate()
        return {"lr": rate, "step": self.step, "expired_at": self._cache.expired_at}

    def _load_settings(self, settings: dict[str, Any]) -> None:
        self.set_learning_rate(settings["lr"])
        self._cache.resume_at(settings["step"])
        self._cache.expired_at = settings["expired_at"]

    def _load_ages(self, prefix: str, source: Source) -> None:
        ages.restore(self._cache, prefix, source)

    def _reset_if_crashed(self) -> None:
        if self._cache.suspects:
            self.reset()
