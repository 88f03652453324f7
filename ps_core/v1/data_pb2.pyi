from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_BFLOAT16: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_INT16: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]

class TableKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TABLE_KIND_EMBEDDING: _ClassVar[TableKind]
    TABLE_KIND_PARAMETER: _ClassVar[TableKind]
    TABLE_KIND_BUFFER: _ClassVar[TableKind]
    TABLE_KIND_POOL: _ClassVar[TableKind]
    TABLE_KIND_OPTIMIZER: _ClassVar[TableKind]

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENCODING_EXACT: _ClassVar[Encoding]
    ENCODING_FLOAT16: _ClassVar[Encoding]
    ENCODING_INT8: _ClassVar[Encoding]
    ENCODING_INT4: _ClassVar[Encoding]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_INT16: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_BOOL: DataType
TABLE_KIND_EMBEDDING: TableKind
TABLE_KIND_PARAMETER: TableKind
TABLE_KIND_BUFFER: TableKind
TABLE_KIND_POOL: TableKind
TABLE_KIND_OPTIMIZER: TableKind
ENCODING_EXACT: Encoding
ENCODING_FLOAT16: Encoding
ENCODING_INT8: Encoding
ENCODING_INT4: Encoding

class StateField(_message.Message):
    __slots__ = ("name", "dtype", "per_row")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PER_ROW_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DataType
    per_row: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., per_row: bool = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("sizes",)
    SIZES_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("name", "kind", "dtype", "dim", "num_rows", "state_key", "shape", "state", "raw_ids", "allow_non_finite", "shared_rows", "input_hash_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    STATE_KEY_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RAW_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    SHARED_ROWS_FIELD_NUMBER: _ClassVar[int]
    INPUT_HASH_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: TableKind
    dtype: DataType
    dim: int
    num_rows: int
    state_key: str
    shape: Shape
    state: _containers.RepeatedCompositeFieldContainer[StateField]
    raw_ids: bool
    allow_non_finite: bool
    shared_rows: _containers.RepeatedScalarFieldContainer[int]
    input_hash_size: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[TableKind, str]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., dim: _Optional[int] = ..., num_rows: _Optional[int] = ..., state_key: _Optional[str] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., state: _Optional[_Iterable[_Union[StateField, _Mapping]]] = ..., raw_ids: bool = ..., allow_non_finite: bool = ..., shared_rows: _Optional[_Iterable[int]] = ..., input_hash_size: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("run", "epoch", "step", "settled")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: int
    step: int
    settled: bool
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[int] = ..., step: _Optional[int] = ..., settled: bool = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("schema", "id", "loading", "progress", "leftover")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LEFTOVER_FIELD_NUMBER: _ClassVar[int]
    schema: Schema
    id: int
    loading: bool
    progress: Progress
    leftover: bool
    def __init__(self, schema: _Optional[_Union[Schema, _Mapping]] = ..., id: _Optional[int] = ..., loading: bool = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., leftover: bool = ...) -> None: ...

class StateValues(_message.Message):
    __slots__ = ("field", "values")
    FIELD_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    field: StateField
    values: bytes
    def __init__(self, field: _Optional[_Union[StateField, _Mapping]] = ..., values: _Optional[bytes] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("dtype", "column", "width", "ids", "values", "steps", "state", "raw_ids", "deleted")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RAW_IDS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    column: int
    width: int
    ids: bytes
    values: bytes
    steps: bytes
    state: _containers.RepeatedCompositeFieldContainer[StateValues]
    raw_ids: bytes
    deleted: bytes
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., column: _Optional[int] = ..., width: _Optional[int] = ..., ids: _Optional[bytes] = ..., values: _Optional[bytes] = ..., steps: _Optional[bytes] = ..., state: _Optional[_Iterable[_Union[StateValues, _Mapping]]] = ..., raw_ids: _Optional[bytes] = ..., deleted: _Optional[bytes] = ...) -> None: ...

class Columns(_message.Message):
    __slots__ = ("start", "stop")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...
