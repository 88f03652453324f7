from ps_core.v1 import data_pb2 as _data_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOLING_NONE: _ClassVar[Pooling]
    POOLING_SUM: _ClassVar[Pooling]
    POOLING_MEAN: _ClassVar[Pooling]

class CopyReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COPY_REASON_REQUESTED: _ClassVar[CopyReason]
    COPY_REASON_LOG_TRIMMED: _ClassVar[CopyReason]
    COPY_REASON_HISTORY_LOST: _ClassVar[CopyReason]
    COPY_REASON_TABLE_CREATED: _ClassVar[CopyReason]
    COPY_REASON_ROLLED_BACK: _ClassVar[CopyReason]
POOLING_NONE: Pooling
POOLING_SUM: Pooling
POOLING_MEAN: Pooling
COPY_REASON_REQUESTED: CopyReason
COPY_REASON_LOG_TRIMMED: CopyReason
COPY_REASON_HISTORY_LOST: CopyReason
COPY_REASON_TABLE_CREATED: CopyReason
COPY_REASON_ROLLED_BACK: CopyReason

class DescribeFleetRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("address", "buckets")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    address: str
    buckets: int
    def __init__(self, address: _Optional[str] = ..., buckets: _Optional[int] = ...) -> None: ...

class DescribeFleetResponse(_message.Message):
    __slots__ = ("shards", "index", "highest_epoch", "protocol")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_EPOCH_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    index: int
    highest_epoch: int
    protocol: int
    def __init__(self, shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., index: _Optional[int] = ..., highest_epoch: _Optional[int] = ..., protocol: _Optional[int] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    class Model(_message.Message):
        __slots__ = ("name", "progress", "tables", "snapshots", "labels", "active_at", "row_bytes", "snapshot_bytes", "lost_tables", "residence")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PROGRESS_FIELD_NUMBER: _ClassVar[int]
        TABLES_FIELD_NUMBER: _ClassVar[int]
        SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
        LABELS_FIELD_NUMBER: _ClassVar[int]
        ACTIVE_AT_FIELD_NUMBER: _ClassVar[int]
        ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
        SNAPSHOT_BYTES_FIELD_NUMBER: _ClassVar[int]
        LOST_TABLES_FIELD_NUMBER: _ClassVar[int]
        RESIDENCE_FIELD_NUMBER: _ClassVar[int]
        name: str
        progress: _data_pb2.Progress
        tables: int
        snapshots: _containers.RepeatedScalarFieldContainer[str]
        labels: _containers.RepeatedCompositeFieldContainer[Label]
        active_at: float
        row_bytes: int
        snapshot_bytes: int
        lost_tables: int
        residence: Residence
        def __init__(self, name: _Optional[str] = ..., progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., tables: _Optional[int] = ..., snapshots: _Optional[_Iterable[str]] = ..., labels: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., active_at: _Optional[float] = ..., row_bytes: _Optional[int] = ..., snapshot_bytes: _Optional[int] = ..., lost_tables: _Optional[int] = ..., residence: _Optional[_Union[Residence, _Mapping]] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ListModelsResponse.Model]
    def __init__(self, models: _Optional[_Iterable[_Union[ListModelsResponse.Model, _Mapping]]] = ...) -> None: ...

class ModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("shard", "incarnation", "position")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    shard: int
    incarnation: int
    position: int
    def __init__(self, shard: _Optional[int] = ..., incarnation: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class ModelWatermarks(_message.Message):
    __slots__ = ("model", "own", "of_peers", "tables", "head", "epoch", "locked")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OWN_FIELD_NUMBER: _ClassVar[int]
    OF_PEERS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LOCKED_FIELD_NUMBER: _ClassVar[int]
    model: str
    own: Watermark
    of_peers: _containers.RepeatedCompositeFieldContainer[Watermark]
    tables: _containers.RepeatedScalarFieldContainer[str]
    head: Head
    epoch: int
    locked: bool
    def __init__(self, model: _Optional[str] = ..., own: _Optional[_Union[Watermark, _Mapping]] = ..., of_peers: _Optional[_Iterable[_Union[Watermark, _Mapping]]] = ..., tables: _Optional[_Iterable[str]] = ..., head: _Optional[_Union[Head, _Mapping]] = ..., epoch: _Optional[int] = ..., locked: bool = ...) -> None: ...

class ListWatermarksRequest(_message.Message):
    __slots__ = ("model", "all_models")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ALL_MODELS_FIELD_NUMBER: _ClassVar[int]
    model: str
    all_models: bool
    def __init__(self, model: _Optional[str] = ..., all_models: bool = ...) -> None: ...

class ListWatermarksResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelWatermarks]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelWatermarks, _Mapping]]] = ...) -> None: ...

class WitnessRequest(_message.Message):
    __slots__ = ("reports",)
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    reports: _containers.RepeatedCompositeFieldContainer[ModelWatermarks]
    def __init__(self, reports: _Optional[_Iterable[_Union[ModelWatermarks, _Mapping]]] = ...) -> None: ...

class WitnessResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("model", "schema")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    model: str
    schema: _data_pb2.Schema
    def __init__(self, model: _Optional[str] = ..., schema: _Optional[_Union[_data_pb2.Schema, _Mapping]] = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = ("model", "snapshot", "edits_since", "with_key_tables")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    EDITS_SINCE_FIELD_NUMBER: _ClassVar[int]
    WITH_KEY_TABLES_FIELD_NUMBER: _ClassVar[int]
    model: str
    snapshot: str
    edits_since: str
    with_key_tables: bool
    def __init__(self, model: _Optional[str] = ..., snapshot: _Optional[str] = ..., edits_since: _Optional[str] = ..., with_key_tables: bool = ...) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ("tables", "cursor", "slices", "progress", "edits", "lost_tables", "snapshot", "full_tables")
    class SlicesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Slices
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Slices, _Mapping]] = ...) -> None: ...
    class EditsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Edit
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Edit, _Mapping]] = ...) -> None: ...
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    LOST_TABLES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    FULL_TABLES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[_data_pb2.Table]
    cursor: bytes
    slices: _containers.MessageMap[str, Slices]
    progress: _data_pb2.Progress
    edits: _containers.MessageMap[str, Edit]
    lost_tables: _containers.RepeatedScalarFieldContainer[str]
    snapshot: Snapshot
    full_tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tables: _Optional[_Iterable[_Union[_data_pb2.Table, _Mapping]]] = ..., cursor: _Optional[bytes] = ..., slices: _Optional[_Mapping[str, Slices]] = ..., progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., edits: _Optional[_Mapping[str, Edit]] = ..., lost_tables: _Optional[_Iterable[str]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., full_tables: _Optional[_Iterable[str]] = ...) -> None: ...

class Edit(_message.Message):
    __slots__ = ("cursor", "whole_table", "unfinished")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    WHOLE_TABLE_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    cursor: bytes
    whole_table: bool
    unfinished: bool
    def __init__(self, cursor: _Optional[bytes] = ..., whole_table: bool = ..., unfinished: bool = ...) -> None: ...

class Slices(_message.Message):
    __slots__ = ("starts",)
    STARTS_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, starts: _Optional[_Iterable[int]] = ...) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ("model", "table")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    model: str
    table: str
    def __init__(self, model: _Optional[str] = ..., table: _Optional[str] = ...) -> None: ...

class DropTableResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Hello(_message.Message):
    __slots__ = ("model", "run", "writer", "rank", "world_size", "epoch", "takeover", "acknowledged", "claims", "protocol", "whole_model", "origin")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TAKEOVER_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    WHOLE_MODEL_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    model: str
    run: str
    writer: str
    rank: int
    world_size: int
    epoch: int
    takeover: bool
    acknowledged: int
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    protocol: int
    whole_model: bool
    origin: Origin
    def __init__(self, model: _Optional[str] = ..., run: _Optional[str] = ..., writer: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., epoch: _Optional[int] = ..., takeover: bool = ..., acknowledged: _Optional[int] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., protocol: _Optional[int] = ..., whole_model: bool = ..., origin: _Optional[_Union[Origin, _Mapping]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("number", "afresh", "snapshot", "preserve", "keeps_edits", "repeated")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AFRESH_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    PRESERVE_FIELD_NUMBER: _ClassVar[int]
    KEEPS_EDITS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    number: int
    afresh: bool
    snapshot: Snapshot
    preserve: bool
    keeps_edits: bool
    repeated: bool
    def __init__(self, number: _Optional[int] = ..., afresh: bool = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., preserve: bool = ..., keeps_edits: bool = ..., repeated: bool = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("schema", "declare", "load", "held", "repair", "has_every_row", "has_keys")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    DECLARE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    REPAIR_FIELD_NUMBER: _ClassVar[int]
    HAS_EVERY_ROW_FIELD_NUMBER: _ClassVar[int]
    HAS_KEYS_FIELD_NUMBER: _ClassVar[int]
    schema: _data_pb2.Schema
    declare: bool
    load: int
    held: bool
    repair: bool
    has_every_row: bool
    has_keys: bool
    def __init__(self, schema: _Optional[_Union[_data_pb2.Schema, _Mapping]] = ..., declare: bool = ..., load: _Optional[int] = ..., held: bool = ..., repair: bool = ..., has_every_row: bool = ..., has_keys: bool = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("table", "rows", "load", "ends_load", "withheld", "unlogged")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    ENDS_LOAD_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    UNLOGGED_FIELD_NUMBER: _ClassVar[int]
    table: str
    rows: _data_pb2.Rows
    load: int
    ends_load: bool
    withheld: bytes
    unlogged: bool
    def __init__(self, table: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., load: _Optional[int] = ..., ends_load: bool = ..., withheld: _Optional[bytes] = ..., unlogged: bool = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("sequence", "changes", "step", "flushed", "close", "cut", "write_back")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    WRITE_BACK_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    step: int
    flushed: bool
    close: bool
    cut: Cut
    write_back: bool
    def __init__(self, sequence: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., step: _Optional[int] = ..., flushed: bool = ..., close: bool = ..., cut: _Optional[_Union[Cut, _Mapping]] = ..., write_back: bool = ...) -> None: ...

class Cut(_message.Message):
    __slots__ = ("name", "failure", "step", "repeats", "tags")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    name: str
    failure: str
    step: int
    repeats: int
    tags: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., failure: _Optional[str] = ..., step: _Optional[int] = ..., repeats: _Optional[int] = ..., tags: _Optional[_Mapping[str, str]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("hello", "batch", "next_bytes", "ticket")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    NEXT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    batch: Batch
    next_bytes: int
    ticket: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., next_bytes: _Optional[int] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("table", "ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: bytes
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[bytes] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("sequence", "lost", "sweeping", "progress", "refusals", "protocol", "waiting", "repairable", "snapshot", "cut_failure", "filling", "written", "rank_absent", "keyed_tables")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    SWEEPING_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    REPAIRABLE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    CUT_FAILURE_FIELD_NUMBER: _ClassVar[int]
    FILLING_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    RANK_ABSENT_FIELD_NUMBER: _ClassVar[int]
    KEYED_TABLES_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    lost: bool
    sweeping: bool
    progress: _data_pb2.Progress
    refusals: _containers.RepeatedCompositeFieldContainer[Refusal]
    protocol: int
    waiting: str
    repairable: _containers.RepeatedScalarFieldContainer[str]
    snapshot: Snapshot
    cut_failure: str
    filling: _containers.RepeatedScalarFieldContainer[str]
    written: int
    rank_absent: bool
    keyed_tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sequence: _Optional[int] = ..., lost: bool = ..., sweeping: bool = ..., progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., refusals: _Optional[_Iterable[_Union[Refusal, _Mapping]]] = ..., protocol: _Optional[int] = ..., waiting: _Optional[str] = ..., repairable: _Optional[_Iterable[str]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., cut_failure: _Optional[str] = ..., filling: _Optional[_Iterable[str]] = ..., written: _Optional[int] = ..., rank_absent: bool = ..., keyed_tables: _Optional[_Iterable[str]] = ...) -> None: ...

class SetEmbeddingsRequest(_message.Message):
    __slots__ = ("hello", "batch")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    batch: Batch
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ...) -> None: ...

class DeleteEmbeddingsRequest(_message.Message):
    __slots__ = ("hello", "sequence", "table", "ids")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    sequence: int
    table: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., sequence: _Optional[int] = ..., table: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("model", "tables", "counts", "ids", "snapshot", "label", "encoding", "with_steps", "pooling", "bags", "lengths", "weights")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    WITH_STEPS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    counts: _containers.RepeatedScalarFieldContainer[int]
    ids: bytes
    snapshot: str
    label: str
    encoding: _data_pb2.Encoding
    with_steps: bool
    pooling: Pooling
    bags: _containers.RepeatedScalarFieldContainer[int]
    lengths: bytes
    weights: bytes
    def __init__(self, model: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., counts: _Optional[_Iterable[int]] = ..., ids: _Optional[bytes] = ..., snapshot: _Optional[str] = ..., label: _Optional[str] = ..., encoding: _Optional[_Union[_data_pb2.Encoding, str]] = ..., with_steps: bool = ..., pooling: _Optional[_Union[Pooling, str]] = ..., bags: _Optional[_Iterable[int]] = ..., lengths: _Optional[bytes] = ..., weights: _Optional[bytes] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("tables", "values", "missing", "overflowed", "steps", "raw_ids", "snapshot")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    OVERFLOWED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    RAW_IDS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[_data_pb2.Table]
    values: bytes
    missing: bytes
    overflowed: bytes
    steps: bytes
    raw_ids: bytes
    snapshot: Snapshot
    def __init__(self, tables: _Optional[_Iterable[_Union[_data_pb2.Table, _Mapping]]] = ..., values: _Optional[bytes] = ..., missing: _Optional[bytes] = ..., overflowed: _Optional[bytes] = ..., steps: _Optional[bytes] = ..., raw_ids: _Optional[bytes] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("model", "table", "snapshot", "columns", "with_state")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WITH_STATE_FIELD_NUMBER: _ClassVar[int]
    model: str
    table: str
    snapshot: str
    columns: _data_pb2.Columns
    with_state: bool
    def __init__(self, model: _Optional[str] = ..., table: _Optional[str] = ..., snapshot: _Optional[str] = ..., columns: _Optional[_Union[_data_pb2.Columns, _Mapping]] = ..., with_state: bool = ...) -> None: ...

class GetEmbeddingsRequest(_message.Message):
    __slots__ = ("selection", "ids", "by_raw_id")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    BY_RAW_ID_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    ids: bytes
    by_raw_id: bool
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., ids: _Optional[bytes] = ..., by_raw_id: bool = ...) -> None: ...

class GetEmbeddingsResponse(_message.Message):
    __slots__ = ("table", "rows", "found")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    table: _data_pb2.Table
    rows: _data_pb2.Rows
    found: bytes
    def __init__(self, table: _Optional[_Union[_data_pb2.Table, _Mapping]] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., found: _Optional[bytes] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("selection", "first", "last", "limit")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    first: int
    last: int
    limit: int
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., first: _Optional[int] = ..., last: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class ScanTablesRequest(_message.Message):
    __slots__ = ("model", "scans")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SCANS_FIELD_NUMBER: _ClassVar[int]
    model: str
    scans: _containers.RepeatedCompositeFieldContainer[ScanRequest]
    def __init__(self, model: _Optional[str] = ..., scans: _Optional[_Iterable[_Union[ScanRequest, _Mapping]]] = ...) -> None: ...

class ScanResponse(_message.Message):
    __slots__ = ("table", "rows", "next")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    table: _data_pb2.Table
    rows: _data_pb2.Rows
    next: int
    def __init__(self, table: _Optional[_Union[_data_pb2.Table, _Mapping]] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., next: _Optional[int] = ...) -> None: ...

class DigestRequest(_message.Message):
    __slots__ = ("selection", "starts", "last", "modulus", "remainder", "each_row", "only_counts", "with_steps", "aside")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    MODULUS_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    EACH_ROW_FIELD_NUMBER: _ClassVar[int]
    ONLY_COUNTS_FIELD_NUMBER: _ClassVar[int]
    WITH_STEPS_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    starts: bytes
    last: int
    modulus: int
    remainder: int
    each_row: bool
    only_counts: bool
    with_steps: bool
    aside: bool
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., starts: _Optional[bytes] = ..., last: _Optional[int] = ..., modulus: _Optional[int] = ..., remainder: _Optional[int] = ..., each_row: bool = ..., only_counts: bool = ..., with_steps: bool = ..., aside: bool = ...) -> None: ...

class DigestResponse(_message.Message):
    __slots__ = ("hashes", "counts", "ids", "next")
    HASHES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    hashes: bytes
    counts: bytes
    ids: bytes
    next: int
    def __init__(self, hashes: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., ids: _Optional[bytes] = ..., next: _Optional[int] = ...) -> None: ...

class ListChangesRequest(_message.Message):
    __slots__ = ("model", "table", "snapshot", "first", "last", "modulus", "remainder", "cursor")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    MODULUS_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    model: str
    table: str
    snapshot: str
    first: int
    last: int
    modulus: int
    remainder: int
    cursor: bytes
    def __init__(self, model: _Optional[str] = ..., table: _Optional[str] = ..., snapshot: _Optional[str] = ..., first: _Optional[int] = ..., last: _Optional[int] = ..., modulus: _Optional[int] = ..., remainder: _Optional[int] = ..., cursor: _Optional[bytes] = ...) -> None: ...

class ListChangesResponse(_message.Message):
    __slots__ = ("ids", "next")
    IDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    next: int
    def __init__(self, ids: _Optional[bytes] = ..., next: _Optional[int] = ...) -> None: ...

class SubscribeRequest(_message.Message):
    __slots__ = ("model", "tables", "cursor", "encoding", "copy", "name", "changes_only", "snapshot", "table_changes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHANGES_ONLY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    TABLE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    model: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    cursor: bytes
    encoding: _data_pb2.Encoding
    copy: bool
    name: str
    changes_only: _containers.RepeatedScalarFieldContainer[str]
    snapshot: str
    table_changes: bool
    def __init__(self, model: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., cursor: _Optional[bytes] = ..., encoding: _Optional[_Union[_data_pb2.Encoding, str]] = ..., copy: bool = ..., name: _Optional[str] = ..., changes_only: _Optional[_Iterable[str]] = ..., snapshot: _Optional[str] = ..., table_changes: bool = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("cursor", "copy_started", "changes", "copy_finished", "table_dropped", "position", "resynced", "table_changed")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    COPY_STARTED_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    COPY_FINISHED_FIELD_NUMBER: _ClassVar[int]
    TABLE_DROPPED_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RESYNCED_FIELD_NUMBER: _ClassVar[int]
    TABLE_CHANGED_FIELD_NUMBER: _ClassVar[int]
    cursor: bytes
    copy_started: CopyStarted
    changes: Changes
    copy_finished: CopyFinished
    table_dropped: TableDropped
    position: Position
    resynced: Resynced
    table_changed: _data_pb2.Table
    def __init__(self, cursor: _Optional[bytes] = ..., copy_started: _Optional[_Union[CopyStarted, _Mapping]] = ..., changes: _Optional[_Union[Changes, _Mapping]] = ..., copy_finished: _Optional[_Union[CopyFinished, _Mapping]] = ..., table_dropped: _Optional[_Union[TableDropped, _Mapping]] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., resynced: _Optional[_Union[Resynced, _Mapping]] = ..., table_changed: _Optional[_Union[_data_pb2.Table, _Mapping]] = ...) -> None: ...

class Resynced(_message.Message):
    __slots__ = ("tables", "reason", "complete")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    reason: CopyReason
    complete: bool
    def __init__(self, tables: _Optional[_Iterable[str]] = ..., reason: _Optional[_Union[CopyReason, str]] = ..., complete: bool = ...) -> None: ...

class CopyStarted(_message.Message):
    __slots__ = ("table", "reason")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    table: _data_pb2.Table
    reason: CopyReason
    def __init__(self, table: _Optional[_Union[_data_pb2.Table, _Mapping]] = ..., reason: _Optional[_Union[CopyReason, str]] = ...) -> None: ...

class Changes(_message.Message):
    __slots__ = ("entries",)
    class Entry(_message.Message):
        __slots__ = ("table", "rows", "encoding")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        ENCODING_FIELD_NUMBER: _ClassVar[int]
        table: str
        rows: _data_pb2.Rows
        encoding: _data_pb2.Encoding
        def __init__(self, table: _Optional[str] = ..., rows: _Optional[_Union[_data_pb2.Rows, _Mapping]] = ..., encoding: _Optional[_Union[_data_pb2.Encoding, str]] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Changes.Entry]
    def __init__(self, entries: _Optional[_Iterable[_Union[Changes.Entry, _Mapping]]] = ...) -> None: ...

class CopyFinished(_message.Message):
    __slots__ = ("table", "complete")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    table: str
    complete: bool
    def __init__(self, table: _Optional[str] = ..., complete: bool = ...) -> None: ...

class TableDropped(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("progress", "loading", "time")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    progress: _data_pb2.Progress
    loading: bool
    time: float
    def __init__(self, progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., loading: bool = ..., time: _Optional[float] = ...) -> None: ...

class CreateSnapshotRequest(_message.Message):
    __slots__ = ("model", "name", "token")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    token: str
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("model", "name", "token", "time", "progress", "tables", "expires", "parent", "parent_name", "lineage", "order", "tags", "preserved", "damage", "bytes", "copied")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tag
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tag, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    PARENT_NAME_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    PRESERVED_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    token: str
    time: float
    progress: _data_pb2.Progress
    tables: int
    expires: bool
    parent: str
    parent_name: str
    lineage: str
    order: int
    tags: _containers.MessageMap[str, Tag]
    preserved: bool
    damage: str
    bytes: int
    copied: bool
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., token: _Optional[str] = ..., time: _Optional[float] = ..., progress: _Optional[_Union[_data_pb2.Progress, _Mapping]] = ..., tables: _Optional[int] = ..., expires: bool = ..., parent: _Optional[str] = ..., parent_name: _Optional[str] = ..., lineage: _Optional[str] = ..., order: _Optional[int] = ..., tags: _Optional[_Mapping[str, Tag]] = ..., preserved: bool = ..., damage: _Optional[str] = ..., bytes: _Optional[int] = ..., copied: bool = ...) -> None: ...

class Tag(_message.Message):
    __slots__ = ("json", "version")
    JSON_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    json: str
    version: int
    def __init__(self, json: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("snapshot", "lineage", "order")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    snapshot: str
    lineage: str
    order: int
    def __init__(self, snapshot: _Optional[str] = ..., lineage: _Optional[str] = ..., order: _Optional[int] = ...) -> None: ...

class TagSnapshotRequest(_message.Message):
    __slots__ = ("model", "name", "tags")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tag
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tag, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    tags: _containers.MessageMap[str, Tag]
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., tags: _Optional[_Mapping[str, Tag]] = ...) -> None: ...

class ListSnapshotsRequest(_message.Message):
    __slots__ = ("model", "unless_version", "with_sizes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UNLESS_VERSION_FIELD_NUMBER: _ClassVar[int]
    WITH_SIZES_FIELD_NUMBER: _ClassVar[int]
    model: str
    unless_version: int
    with_sizes: bool
    def __init__(self, model: _Optional[str] = ..., unless_version: _Optional[int] = ..., with_sizes: bool = ...) -> None: ...

class ListSnapshotsResponse(_message.Message):
    __slots__ = ("snapshots", "labels", "version", "head", "lost_tables")
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    LOST_TABLES_FIELD_NUMBER: _ClassVar[int]
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    labels: _containers.RepeatedCompositeFieldContainer[Label]
    version: int
    head: Head
    lost_tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., labels: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., version: _Optional[int] = ..., head: _Optional[_Union[Head, _Mapping]] = ..., lost_tables: _Optional[_Iterable[str]] = ...) -> None: ...

class Label(_message.Message):
    __slots__ = ("name", "history")
    class Promotion(_message.Message):
        __slots__ = ("snapshot", "version", "time", "author", "message", "reverts")
        SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        TIME_FIELD_NUMBER: _ClassVar[int]
        AUTHOR_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        REVERTS_FIELD_NUMBER: _ClassVar[int]
        snapshot: str
        version: int
        time: float
        author: str
        message: str
        reverts: bool
        def __init__(self, snapshot: _Optional[str] = ..., version: _Optional[int] = ..., time: _Optional[float] = ..., author: _Optional[str] = ..., message: _Optional[str] = ..., reverts: bool = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    name: str
    history: _containers.RepeatedCompositeFieldContainer[Label.Promotion]
    def __init__(self, name: _Optional[str] = ..., history: _Optional[_Iterable[_Union[Label.Promotion, _Mapping]]] = ...) -> None: ...

class PromoteRequest(_message.Message):
    __slots__ = ("model", "label", "snapshot", "version", "author", "message", "reverts")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REVERTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    label: str
    snapshot: str
    version: int
    author: str
    message: str
    reverts: bool
    def __init__(self, model: _Optional[str] = ..., label: _Optional[str] = ..., snapshot: _Optional[str] = ..., version: _Optional[int] = ..., author: _Optional[str] = ..., message: _Optional[str] = ..., reverts: bool = ...) -> None: ...

class ExpireSnapshotResponse(_message.Message):
    __slots__ = ("kept",)
    KEPT_FIELD_NUMBER: _ClassVar[int]
    kept: str
    def __init__(self, kept: _Optional[str] = ...) -> None: ...

class LeaseSnapshotRequest(_message.Message):
    __slots__ = ("model", "name")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class LeaseSnapshotResponse(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class DeleteSnapshotRequest(_message.Message):
    __slots__ = ("model", "name", "phase")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PHASE_WHOLE: _ClassVar[DeleteSnapshotRequest.Phase]
        PHASE_ASK: _ClassVar[DeleteSnapshotRequest.Phase]
        PHASE_DELETE: _ClassVar[DeleteSnapshotRequest.Phase]
        PHASE_CANCEL: _ClassVar[DeleteSnapshotRequest.Phase]
    PHASE_WHOLE: DeleteSnapshotRequest.Phase
    PHASE_ASK: DeleteSnapshotRequest.Phase
    PHASE_DELETE: DeleteSnapshotRequest.Phase
    PHASE_CANCEL: DeleteSnapshotRequest.Phase
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    phase: DeleteSnapshotRequest.Phase
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., phase: _Optional[_Union[DeleteSnapshotRequest.Phase, str]] = ...) -> None: ...

class DeleteSnapshotResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("model", "snapshot", "phase", "epoch")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PHASE_WHOLE: _ClassVar[RollbackRequest.Phase]
        PHASE_PREPARE: _ClassVar[RollbackRequest.Phase]
        PHASE_APPLY: _ClassVar[RollbackRequest.Phase]
        PHASE_FINISH: _ClassVar[RollbackRequest.Phase]
    PHASE_WHOLE: RollbackRequest.Phase
    PHASE_PREPARE: RollbackRequest.Phase
    PHASE_APPLY: RollbackRequest.Phase
    PHASE_FINISH: RollbackRequest.Phase
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    model: str
    snapshot: str
    phase: RollbackRequest.Phase
    epoch: int
    def __init__(self, model: _Optional[str] = ..., snapshot: _Optional[str] = ..., phase: _Optional[_Union[RollbackRequest.Phase, str]] = ..., epoch: _Optional[int] = ...) -> None: ...

class RollbackResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Residence(_message.Message):
    __slots__ = ("role", "destination", "moved", "move", "source_cursor", "orphans")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ROLE_HOME: _ClassVar[Residence.Role]
        ROLE_MIRROR: _ClassVar[Residence.Role]
        ROLE_ARRIVING: _ClassVar[Residence.Role]
        ROLE_LEAVING: _ClassVar[Residence.Role]
    ROLE_HOME: Residence.Role
    ROLE_MIRROR: Residence.Role
    ROLE_ARRIVING: Residence.Role
    ROLE_LEAVING: Residence.Role
    ROLE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_CURSOR_FIELD_NUMBER: _ClassVar[int]
    ORPHANS_FIELD_NUMBER: _ClassVar[int]
    role: Residence.Role
    destination: str
    moved: bool
    move: str
    source_cursor: str
    orphans: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, role: _Optional[_Union[Residence.Role, str]] = ..., destination: _Optional[str] = ..., moved: bool = ..., move: _Optional[str] = ..., source_cursor: _Optional[str] = ..., orphans: _Optional[_Iterable[str]] = ...) -> None: ...

class DescribeResidenceRequest(_message.Message):
    __slots__ = ("model", "with_state")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WITH_STATE_FIELD_NUMBER: _ClassVar[int]
    model: str
    with_state: bool
    def __init__(self, model: _Optional[str] = ..., with_state: bool = ...) -> None: ...

class DescribeResidenceResponse(_message.Message):
    __slots__ = ("residence", "empty", "emptied", "holds", "changed", "has_aside", "state")
    RESIDENCE_FIELD_NUMBER: _ClassVar[int]
    EMPTY_FIELD_NUMBER: _ClassVar[int]
    EMPTIED_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    HAS_ASIDE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    residence: Residence
    empty: bool
    emptied: bool
    holds: str
    changed: int
    has_aside: bool
    state: bytes
    def __init__(self, residence: _Optional[_Union[Residence, _Mapping]] = ..., empty: bool = ..., emptied: bool = ..., holds: _Optional[str] = ..., changed: _Optional[int] = ..., has_aside: bool = ..., state: _Optional[bytes] = ...) -> None: ...

class SetResidenceRequest(_message.Message):
    __slots__ = ("model", "expected", "residence")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    RESIDENCE_FIELD_NUMBER: _ClassVar[int]
    model: str
    expected: Residence
    residence: Residence
    def __init__(self, model: _Optional[str] = ..., expected: _Optional[_Union[Residence, _Mapping]] = ..., residence: _Optional[_Union[Residence, _Mapping]] = ...) -> None: ...

class CopySession(_message.Message):
    __slots__ = ("model", "id", "aside")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    model: str
    id: str
    aside: bool
    def __init__(self, model: _Optional[str] = ..., id: _Optional[str] = ..., aside: bool = ...) -> None: ...

class BeginCopyRequest(_message.Message):
    __slots__ = ("session", "tables", "recovering")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    RECOVERING_FIELD_NUMBER: _ClassVar[int]
    session: CopySession
    tables: _containers.RepeatedCompositeFieldContainer[_data_pb2.Table]
    recovering: bool
    def __init__(self, session: _Optional[_Union[CopySession, _Mapping]] = ..., tables: _Optional[_Iterable[_Union[_data_pb2.Table, _Mapping]]] = ..., recovering: bool = ...) -> None: ...

class BeginCopyResponse(_message.Message):
    __slots__ = ("cursors", "holds", "empty_tables")
    CURSORS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    EMPTY_TABLES_FIELD_NUMBER: _ClassVar[int]
    cursors: _containers.RepeatedScalarFieldContainer[str]
    holds: str
    empty_tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, cursors: _Optional[_Iterable[str]] = ..., holds: _Optional[str] = ..., empty_tables: _Optional[_Iterable[str]] = ...) -> None: ...

class CopyRowsRequest(_message.Message):
    __slots__ = ("session", "table", "rows")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    session: CopySession
    table: str
    rows: _containers.RepeatedCompositeFieldContainer[_data_pb2.Rows]
    def __init__(self, session: _Optional[_Union[CopySession, _Mapping]] = ..., table: _Optional[str] = ..., rows: _Optional[_Iterable[_Union[_data_pb2.Rows, _Mapping]]] = ...) -> None: ...

class EndCopyRequest(_message.Message):
    __slots__ = ("session", "tables", "cursors", "holds", "snapshot", "edited", "trained", "serve", "states", "handover")
    class Handover(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        HANDOVER_EDITS: _ClassVar[EndCopyRequest.Handover]
        HANDOVER_FENCES: _ClassVar[EndCopyRequest.Handover]
        HANDOVER_WRITERS: _ClassVar[EndCopyRequest.Handover]
    HANDOVER_EDITS: EndCopyRequest.Handover
    HANDOVER_FENCES: EndCopyRequest.Handover
    HANDOVER_WRITERS: EndCopyRequest.Handover
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CURSORS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    EDITED_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    SERVE_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    HANDOVER_FIELD_NUMBER: _ClassVar[int]
    session: CopySession
    tables: _containers.RepeatedCompositeFieldContainer[_data_pb2.Table]
    cursors: _containers.RepeatedScalarFieldContainer[str]
    holds: str
    snapshot: Snapshot
    edited: _containers.RepeatedScalarFieldContainer[str]
    trained: bool
    serve: bool
    states: _containers.RepeatedScalarFieldContainer[bytes]
    handover: EndCopyRequest.Handover
    def __init__(self, session: _Optional[_Union[CopySession, _Mapping]] = ..., tables: _Optional[_Iterable[_Union[_data_pb2.Table, _Mapping]]] = ..., cursors: _Optional[_Iterable[str]] = ..., holds: _Optional[str] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., edited: _Optional[_Iterable[str]] = ..., trained: bool = ..., serve: bool = ..., states: _Optional[_Iterable[bytes]] = ..., handover: _Optional[_Union[EndCopyRequest.Handover, str]] = ...) -> None: ...

class CopyHistoryRequest(_message.Message):
    __slots__ = ("model", "snapshots", "head", "labels")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    model: str
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    head: Head
    labels: _containers.RepeatedCompositeFieldContainer[Label]
    def __init__(self, model: _Optional[str] = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., head: _Optional[_Union[Head, _Mapping]] = ..., labels: _Optional[_Iterable[_Union[Label, _Mapping]]] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("shard", "tables", "writers", "followers", "counters", "gauges", "models")
    class TableStats(_message.Message):
        __slots__ = ("model", "table", "rows_written", "rows_deleted", "rows_refused", "rows_read")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        ROWS_WRITTEN_FIELD_NUMBER: _ClassVar[int]
        ROWS_DELETED_FIELD_NUMBER: _ClassVar[int]
        ROWS_REFUSED_FIELD_NUMBER: _ClassVar[int]
        ROWS_READ_FIELD_NUMBER: _ClassVar[int]
        model: str
        table: _data_pb2.Table
        rows_written: int
        rows_deleted: int
        rows_refused: int
        rows_read: int
        def __init__(self, model: _Optional[str] = ..., table: _Optional[_Union[_data_pb2.Table, _Mapping]] = ..., rows_written: _Optional[int] = ..., rows_deleted: _Optional[int] = ..., rows_refused: _Optional[int] = ..., rows_read: _Optional[int] = ...) -> None: ...
    class WriterStats(_message.Message):
        __slots__ = ("model", "run", "writer", "rank", "sequence", "step", "idle_seconds")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        RUN_FIELD_NUMBER: _ClassVar[int]
        WRITER_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        model: str
        run: str
        writer: str
        rank: int
        sequence: int
        step: int
        idle_seconds: float
        def __init__(self, model: _Optional[str] = ..., run: _Optional[str] = ..., writer: _Optional[str] = ..., rank: _Optional[int] = ..., sequence: _Optional[int] = ..., step: _Optional[int] = ..., idle_seconds: _Optional[float] = ...) -> None: ...
    class FollowerStats(_message.Message):
        __slots__ = ("model", "name", "peer", "encoding", "lag_records", "lag_seconds", "bytes_sent", "copying", "snapshot")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        PEER_FIELD_NUMBER: _ClassVar[int]
        ENCODING_FIELD_NUMBER: _ClassVar[int]
        LAG_RECORDS_FIELD_NUMBER: _ClassVar[int]
        LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
        BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
        COPYING_FIELD_NUMBER: _ClassVar[int]
        SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
        model: str
        name: str
        peer: str
        encoding: _data_pb2.Encoding
        lag_records: int
        lag_seconds: float
        bytes_sent: int
        copying: bool
        snapshot: str
        def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., peer: _Optional[str] = ..., encoding: _Optional[_Union[_data_pb2.Encoding, str]] = ..., lag_records: _Optional[int] = ..., lag_seconds: _Optional[float] = ..., bytes_sent: _Optional[int] = ..., copying: bool = ..., snapshot: _Optional[str] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class GaugesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    GAUGES_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    shard: int
    tables: _containers.RepeatedCompositeFieldContainer[Stats.TableStats]
    writers: _containers.RepeatedCompositeFieldContainer[Stats.WriterStats]
    followers: _containers.RepeatedCompositeFieldContainer[Stats.FollowerStats]
    counters: _containers.ScalarMap[str, float]
    gauges: _containers.ScalarMap[str, float]
    models: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, shard: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[Stats.TableStats, _Mapping]]] = ..., writers: _Optional[_Iterable[_Union[Stats.WriterStats, _Mapping]]] = ..., followers: _Optional[_Iterable[_Union[Stats.FollowerStats, _Mapping]]] = ..., counters: _Optional[_Mapping[str, float]] = ..., gauges: _Optional[_Mapping[str, float]] = ..., models: _Optional[_Iterable[str]] = ...) -> None: ...
