from ps_core.v1 import data_pb2 as _data_pb2
from ps_core.v1 import service_pb2 as _service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Layout(_message.Message):
    __slots__ = ("boundaries", "state", "raw_ids")
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RAW_IDS_FIELD_NUMBER: _ClassVar[int]
    boundaries: _containers.RepeatedScalarFieldContainer[int]
    state: _containers.RepeatedCompositeFieldContainer[_data_pb2.StateField]
    raw_ids: bool
    def __init__(self, boundaries: _Optional[_Iterable[int]] = ..., state: _Optional[_Iterable[_Union[_data_pb2.StateField, _Mapping]]] = ..., raw_ids: bool = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("id", "model", "schema", "layouts", "created", "restored", "run", "epoch", "progress", "last_stamp", "first_stamp", "written", "stale", "loading", "loaded", "redeclared", "leftover", "repairing", "filled", "edits", "trained", "full")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LAST_STAMP_FIELD_NUMBER: _ClassVar[int]
    FIRST_STAMP_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    REDECLARED_FIELD_NUMBER: _ClassVar[int]
    LEFTOVER_FIELD_NUMBER: _ClassVar[int]
    REPAIRING_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    id: int
    model: str
    schema: _data_pb2.Schema
    layouts: _containers.RepeatedCompositeFieldContainer[Layout]
    created: int
    restored: bool
    run: str
    epoch: int
    progress: _data_pb2.Progress
    last_stamp: int
    first_stamp: int
    written: bool
    stale: bool
    loading: bool
    loaded: int
    redeclared: int
    leftover: bool
    repairing: bool
    filled: int
    edits: _containers.RepeatedCompositeFieldContainer[Edit]
    trained: _data_pb2.Progress
    full: bool
    def __init__(self, id: _Optional[int] = ..., model: _Optional[str] = ..., schema: _Optional[_Union[_data_pb2.Schema, _Mapping]] = ..., layouts: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ..., created: _Optional[int] = ..., restored: bool = ..., run: _Optional[str] = ..., epoch: _Optional[int] = ..., progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., last_stamp: _Optional[int] = ..., first_stamp: _Optional[int] = ..., written: bool = ..., stale: bool = ..., loading: bool = ..., loaded: _Optional[int] = ..., redeclared: _Optional[int] = ..., leftover: bool = ..., repairing: bool = ..., filled: _Optional[int] = ..., edits: _Optional[_Iterable[_Union[Edit, _Mapping]]] = ..., trained: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., full: bool = ...) -> None: ...

class Edit(_message.Message):
    __slots__ = ("position", "whole_table", "rows_unknown")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    WHOLE_TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    position: int
    whole_table: bool
    rows_unknown: bool
    def __init__(self, position: _Optional[int] = ..., whole_table: bool = ..., rows_unknown: bool = ...) -> None: ...

class DroppedTable(_message.Message):
    __slots__ = ("id", "model", "name", "created", "dropped", "freed")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    id: int
    model: str
    name: str
    created: int
    dropped: int
    freed: bool
    def __init__(self, id: _Optional[int] = ..., model: _Optional[str] = ..., name: _Optional[str] = ..., created: _Optional[int] = ..., dropped: _Optional[int] = ..., freed: bool = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "locked", "rolling_back", "epoch", "known_from", "head", "snapshot_noted", "of_peers", "loss", "trained", "residence", "copy")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOCKED_FIELD_NUMBER: _ClassVar[int]
    ROLLING_BACK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FROM_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_NOTED_FIELD_NUMBER: _ClassVar[int]
    OF_PEERS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    RESIDENCE_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    name: str
    locked: bool
    rolling_back: str
    epoch: int
    known_from: int
    head: _service_pb2.Head
    snapshot_noted: int
    of_peers: _containers.RepeatedCompositeFieldContainer[_service_pb2.Watermark]
    loss: Loss
    trained: bool
    residence: _service_pb2.Residence
    copy: Copy
    def __init__(self, name: _Optional[str] = ..., locked: bool = ..., rolling_back: _Optional[str] = ..., epoch: _Optional[int] = ..., known_from: _Optional[int] = ..., head: _Optional[_Union[_service_pb2.Head, _Mapping]] = ..., snapshot_noted: _Optional[int] = ..., of_peers: _Optional[_Iterable[_Union[_service_pb2.Watermark, _Mapping]]] = ..., loss: _Optional[_Union[Loss, _Mapping]] = ..., trained: bool = ..., residence: _Optional[_Union[_service_pb2.Residence, _Mapping]] = ..., copy: _Optional[_Union[Copy, _Mapping]] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("session", "cursors", "snapshot", "position", "served")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    CURSORS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    session: str
    cursors: _containers.RepeatedScalarFieldContainer[str]
    snapshot: str
    position: int
    served: bool
    def __init__(self, session: _Optional[str] = ..., cursors: _Optional[_Iterable[str]] = ..., snapshot: _Optional[str] = ..., position: _Optional[int] = ..., served: bool = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("tables", "since", "incarnations")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    INCARNATIONS_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    since: int
    incarnations: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tables: _Optional[_Iterable[str]] = ..., since: _Optional[int] = ..., incarnations: _Optional[_Iterable[int]] = ...) -> None: ...

class Label(_message.Message):
    __slots__ = ("model", "label")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    label: _service_pb2.Label
    def __init__(self, model: _Optional[str] = ..., label: _Optional[_Union[_service_pb2.Label, _Mapping]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("model", "name", "epoch", "world_size", "fenced", "ended", "origin")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FENCED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    epoch: int
    world_size: int
    fenced: str
    ended: int
    origin: int
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., epoch: _Optional[int] = ..., world_size: _Optional[int] = ..., fenced: _Optional[str] = ..., ended: _Optional[int] = ..., origin: _Optional[int] = ...) -> None: ...

class Writer(_message.Message):
    __slots__ = ("id", "model", "run", "rank", "sequence", "step", "flushed", "closed", "retired", "retired_at", "joined", "time", "reset")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    RETIRED_AT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    run: str
    rank: int
    sequence: int
    step: int
    flushed: bool
    closed: bool
    retired: bool
    retired_at: int
    joined: int
    time: float
    reset: bool
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., run: _Optional[str] = ..., rank: _Optional[int] = ..., sequence: _Optional[int] = ..., step: _Optional[int] = ..., flushed: bool = ..., closed: bool = ..., retired: bool = ..., retired_at: _Optional[int] = ..., joined: _Optional[int] = ..., time: _Optional[float] = ..., reset: bool = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("writer", "name", "table", "stamp", "load", "loading", "repair", "partial", "began")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    REPAIR_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    writer: str
    name: str
    table: int
    stamp: int
    load: int
    loading: bool
    repair: bool
    partial: bool
    began: int
    def __init__(self, writer: _Optional[str] = ..., name: _Optional[str] = ..., table: _Optional[int] = ..., stamp: _Optional[int] = ..., load: _Optional[int] = ..., loading: bool = ..., repair: bool = ..., partial: bool = ..., began: _Optional[int] = ...) -> None: ...

class LogEpoch(_message.Message):
    __slots__ = ("id", "start")
    ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    id: int
    start: int
    def __init__(self, id: _Optional[int] = ..., start: _Optional[int] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("models", "tables", "runs", "writers", "claims", "epochs", "dropped", "labels", "snapshots")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    writers: _containers.RepeatedCompositeFieldContainer[Writer]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    epochs: _containers.RepeatedCompositeFieldContainer[LogEpoch]
    dropped: _containers.RepeatedCompositeFieldContainer[DroppedTable]
    labels: _containers.RepeatedCompositeFieldContainer[Label]
    snapshots: _containers.RepeatedCompositeFieldContainer[_service_pb2.Snapshot]
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ..., writers: _Optional[_Iterable[_Union[Writer, _Mapping]]] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., epochs: _Optional[_Iterable[_Union[LogEpoch, _Mapping]]] = ..., dropped: _Optional[_Iterable[_Union[DroppedTable, _Mapping]]] = ..., labels: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., snapshots: _Optional[_Iterable[_Union[_service_pb2.Snapshot, _Mapping]]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("removed", "stored", "blocks")
    class Block(_message.Message):
        __slots__ = ("space", "rows", "record_size", "deleted", "columns", "whole_size", "unlogged")
        SPACE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        RECORD_SIZE_FIELD_NUMBER: _ClassVar[int]
        DELETED_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        WHOLE_SIZE_FIELD_NUMBER: _ClassVar[int]
        UNLOGGED_FIELD_NUMBER: _ClassVar[int]
        space: int
        rows: int
        record_size: int
        deleted: int
        columns: _data_pb2.Columns
        whole_size: int
        unlogged: bool
        def __init__(self, space: _Optional[int] = ..., rows: _Optional[int] = ..., record_size: _Optional[int] = ..., deleted: _Optional[int] = ..., columns: _Optional[_Union[_data_pb2.Columns, _Mapping]] = ..., whole_size: _Optional[int] = ..., unlogged: bool = ...) -> None: ...
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    removed: Entries
    stored: Entries
    blocks: _containers.RepeatedCompositeFieldContainer[Commit.Block]
    def __init__(self, removed: _Optional[_Union[Entries, _Mapping]] = ..., stored: _Optional[_Union[Entries, _Mapping]] = ..., blocks: _Optional[_Iterable[_Union[Commit.Block, _Mapping]]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("position", "entries", "changed", "forgotten", "rows_position")
    class ChangedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    ROWS_POSITION_FIELD_NUMBER: _ClassVar[int]
    position: int
    entries: Entries
    changed: _containers.ScalarMap[str, int]
    forgotten: int
    rows_position: int
    def __init__(self, position: _Optional[int] = ..., entries: _Optional[_Union[Entries, _Mapping]] = ..., changed: _Optional[_Mapping[str, int]] = ..., forgotten: _Optional[int] = ..., rows_position: _Optional[int] = ...) -> None: ...

class ChangedIds(_message.Message):
    __slots__ = ("sections",)
    class Section(_message.Message):
        __slots__ = ("table", "count", "checksum")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        table: int
        count: int
        checksum: int
        def __init__(self, table: _Optional[int] = ..., count: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    sections: _containers.RepeatedCompositeFieldContainer[ChangedIds.Section]
    def __init__(self, sections: _Optional[_Iterable[_Union[ChangedIds.Section, _Mapping]]] = ...) -> None: ...
