from ps_core.v1 import data_pb2 as _data_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Layout(_message.Message):
    __slots__ = ("cuts", "state", "raw_ids")
    CUTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RAW_IDS_FIELD_NUMBER: _ClassVar[int]
    cuts: _containers.RepeatedScalarFieldContainer[int]
    state: _containers.RepeatedCompositeFieldContainer[_data_pb2.StateField]
    raw_ids: bool
    def __init__(self, cuts: _Optional[_Iterable[int]] = ..., state: _Optional[_Iterable[_Union[_data_pb2.StateField, _Mapping]]] = ..., raw_ids: _Optional[bool] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("id", "model", "schema", "layouts", "created", "restored", "run", "epoch", "progress", "last_stamp", "first_stamp", "written", "stale", "loading", "loaded")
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
    def __init__(self, id: _Optional[int] = ..., model: _Optional[str] = ..., schema: _Optional[_Union[_data_pb2.Schema, _Mapping]] = ..., layouts: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ..., created: _Optional[int] = ..., restored: _Optional[bool] = ..., run: _Optional[str] = ..., epoch: _Optional[int] = ..., progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., last_stamp: _Optional[int] = ..., first_stamp: _Optional[int] = ..., written: _Optional[bool] = ..., stale: _Optional[bool] = ..., loading: _Optional[bool] = ..., loaded: _Optional[int] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "locked", "rolling_back", "epoch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOCKED_FIELD_NUMBER: _ClassVar[int]
    ROLLING_BACK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    locked: bool
    rolling_back: str
    epoch: int
    def __init__(self, name: _Optional[str] = ..., locked: _Optional[bool] = ..., rolling_back: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("model", "name", "epoch", "world_size", "fenced")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FENCED_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    epoch: int
    world_size: int
    fenced: str
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., epoch: _Optional[int] = ..., world_size: _Optional[int] = ..., fenced: _Optional[str] = ...) -> None: ...

class Writer(_message.Message):
    __slots__ = ("id", "model", "run", "rank", "sequence", "step", "flushed", "closed", "retired")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    run: str
    rank: int
    sequence: int
    step: int
    flushed: bool
    closed: bool
    retired: bool
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., run: _Optional[str] = ..., rank: _Optional[int] = ..., sequence: _Optional[int] = ..., step: _Optional[int] = ..., flushed: _Optional[bool] = ..., closed: _Optional[bool] = ..., retired: _Optional[bool] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("writer", "name", "table", "stamp", "load", "loading")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    writer: str
    name: str
    table: int
    stamp: int
    load: int
    loading: bool
    def __init__(self, writer: _Optional[str] = ..., name: _Optional[str] = ..., table: _Optional[int] = ..., stamp: _Optional[int] = ..., load: _Optional[int] = ..., loading: _Optional[bool] = ...) -> None: ...

class LogEpoch(_message.Message):
    __slots__ = ("id", "start")
    ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    id: int
    start: int
    def __init__(self, id: _Optional[int] = ..., start: _Optional[int] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("models", "tables", "runs", "writers", "claims", "epochs")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    writers: _containers.RepeatedCompositeFieldContainer[Writer]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    epochs: _containers.RepeatedCompositeFieldContainer[LogEpoch]
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ..., writers: _Optional[_Iterable[_Union[Writer, _Mapping]]] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., epochs: _Optional[_Iterable[_Union[LogEpoch, _Mapping]]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("removed", "stored", "blocks")
    class Block(_message.Message):
        __slots__ = ("space", "rows", "record_size", "deleted")
        SPACE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        RECORD_SIZE_FIELD_NUMBER: _ClassVar[int]
        DELETED_FIELD_NUMBER: _ClassVar[int]
        space: int
        rows: int
        record_size: int
        deleted: int
        def __init__(self, space: _Optional[int] = ..., rows: _Optional[int] = ..., record_size: _Optional[int] = ..., deleted: _Optional[int] = ...) -> None: ...
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    removed: Entries
    stored: Entries
    blocks: _containers.RepeatedCompositeFieldContainer[Commit.Block]
    def __init__(self, removed: _Optional[_Union[Entries, _Mapping]] = ..., stored: _Optional[_Union[Entries, _Mapping]] = ..., blocks: _Optional[_Iterable[_Union[Commit.Block, _Mapping]]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("position", "entries")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    position: int
    entries: Entries
    def __init__(self, position: _Optional[int] = ..., entries: _Optional[_Union[Entries, _Mapping]] = ...) -> None: ...
