"""From Arrow columns, in the types that other programs give them, to exact NumPy arrays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_core import limits
from ps_core.arrays import MAX_ID, MAX_UNSIGNED_ID, MIN_ID, Array, Ids, as_ids
from ps_core.errors import InvalidInputError

_INTEGER = r"(?i)^\s*(?:(?P<decimal>[+-]?[0-9]{1,60})(?:\.0*)?|(?P<hex>0x[0-9a-f]{1,16}))\s*$"
_WHOLE = pa.decimal256(76, 0)
_LISTS = (
    pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
)
_TEXTS = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")
_SPARSE = 0
"""The `type` of a Spark ML vector that lists only its values other than zero."""
MEND = "mend that row or leave it out"
NOT_STEPS = "rename the column if it does not hold training steps"
_NOT_IDS = "name the column of ids with --id-column, or one of names with --key-column"


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type inside a pandas categorical or an extension type, such as Arrow's tensors."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    return str(kind) in _TEXTS  # Hive and Impala do not mark their bytes as text


def is_integer(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale <= 0))


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests)


def element_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of the numbers in a column of vectors, or None for any other column."""
    if pa.types.is_struct(kind) and {"type", "values"} <= {field.name for field in kind}:
        kind = kind.field("values").type
    return kind.value_type if isinstance(kind, _LISTS) and is_number(kind.value_type) else None


def spells_integers(text: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(text.cast(pa.large_binary()), _INTEGER)).as_py())


@dataclass(frozen=True)
class Cells:
    """Some rows and columns of a file. What does not fit is refused by its row."""

    columns: dict[str, pa.Array]
    path: Path
    rows: Ids
    """The number of each row in the file."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Ids) -> Self:
        def some(name: str) -> pa.Array:
            column = self.plain(name)
            is_view = str(column.type) in ("string_view", "binary_view")  # which Arrow cannot take
            return (column.cast(pa.large_binary()) if is_view else column).take(places)

        columns = {name: some(name) for name in self.columns}
        return replace(self, columns=columns, rows=self.rows[places])

    def without_empty(self, names: Iterable[str]) -> Self:
        """Drop the rows that are empty in all of the named columns, as spreadsheets leave them."""
        empty = np.ones(len(self), bool)
        for column in map(self.plain, names):
            if is_text(column.type):
                blank = pc.match_substring_regex(column.cast(pa.large_binary()), r"^\s*$")
                empty &= _to_numpy(blank.fill_null(True))
            else:
                empty &= _to_numpy(column.is_null(nan_is_null=True))
            if not empty.any():
                return self
        return self.take(np.flatnonzero(~empty))

    def plain(self, name: str) -> pa.Array:
        column = self.columns[name]
        while isinstance(column, pa.ExtensionArray):
            column = column.storage
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def ids(self, name: str) -> Ids:
        column = self._filled(name)
        if pa.types.is_integer(column.type):
            return as_ids(column.to_numpy())
        if pa.types.is_floating(column.type):
            return self._float_ids(name, column.to_numpy())
        if pa.types.is_decimal(column.type):
            # By their digits, since Arrow gets some wrong when it drops a long fraction of zeros.
            digits = pc.replace_substring_regex(column.cast(pa.string()), r"^0\.?E.*", "0")
            return self._text_ids(name, digits)
        if is_text(column.type):
            return self._text_ids(name, column)
        raise self._wrong_type(name, _NOT_IDS)

    def keys(self, name: str, *, required: bool) -> list[str]:
        """The text keys, with "" for a row without one. Integers, such as SKUs, become text."""
        column = self.plain(name)
        if not (is_text(column.type) or pa.types.is_integer(column.type)):
            raise self._wrong_type(name, "store text in it")
        try:
            text = column.cast(pa.large_string()).fill_null("")
        except pa.ArrowInvalid:
            raise self._wrong_type(name, "store UTF-8 text in it") from None
        lengths = _to_numpy(pc.binary_length(text))
        flaw = f"has {{}}, which takes over {limits.KEY_BYTES:,} bytes,"
        self._refuse(name, lengths > limits.KEY_BYTES, flaw, "shorten that key")
        self._refuse(name, (lengths == 0) & required, "has nothing", MEND)
        keys: list[str] = text.to_pylist()
        return keys

    def steps(self, name: str) -> Ids:
        if not pa.types.is_integer(self.plain(name).type):
            raise self._wrong_type(name, NOT_STEPS)
        steps: Array = self._filled(name, NOT_STEPS).to_numpy()
        self._refuse(name, (steps < 0) | (steps > MAX_ID), "has {}, which is no step,", NOT_STEPS)
        return steps.astype(np.int64, copy=False)

    def numbers(self, name: str) -> Array:
        if not is_number(self.plain(name).type):
            raise self._wrong_type(name, "store numbers in it")
        return _to_numpy(self._filled(name))

    def widths(self, name: str) -> Array:
        """The length of each row's vector."""
        if element_type(self.plain(name).type) is None:
            raise self._wrong_type(name, "store a list of numbers in each row")
        column = self._filled(name)
        lengths = pc.list_value_length(_stored_values(column))
        if pa.types.is_struct(column.type) and column.type.get_field_index("size") >= 0:
            sparse = pc.equal(column.field("type"), _SPARSE)
            lengths = pc.if_else(sparse, column.field("size").cast(lengths.type), lengths)
        self._refuse(name, lengths.is_null(), "has nothing", MEND)
        return _to_numpy(lengths)

    def vectors(self, name: str, width: int) -> Array:
        flaw = f"does not have {width} values, as the first row does,"
        self._refuse(name, self.widths(name) != width, flaw, MEND)
        column = self.plain(name)
        lists = _stored_values(column)
        if (flat := lists.flatten()).null_count:
            rows = pc.list_parent_indices(lists).filter(flat.is_null()).to_numpy()
            self._refuse(name, np.isin(np.arange(len(lists)), rows), "has a null", MEND)
        if lists is not column and pc.any(pc.equal(column.field("type"), _SPARSE)).as_py():
            return self._densified(name, _to_numpy(flat), width)
        return _to_numpy(flat).reshape(-1, width)

    def _densified(self, name: str, values: Array, width: int) -> Array:
        """Spark stores each vector in whichever form is shorter, so one column may have both."""
        column, flaw = self.plain(name), "has a sparse vector whose indices do not fit"
        if column.type.get_field_index("indices") < 0:
            raise self._wrong_type(name, "store the indices of its sparse vectors")
        indices = column.field("indices").cast(pa.list_(pa.int64()))
        sparse = _to_numpy(pc.equal(column.field("type"), _SPARSE).fill_null(False))
        counts = _to_numpy(pc.list_value_length(column.field("values")).fill_null(0))
        listed = _to_numpy(pc.list_value_length(indices).fill_null(0))
        self._refuse(name, sparse & (listed != counts), flaw, MEND)
        rows = np.repeat(np.arange(len(column)), counts)
        places = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        places[sparse[rows]] = _to_numpy(indices.filter(sparse).flatten().fill_null(-1))
        strays = rows[(places < 0) | (places >= width)]
        self._refuse(name, np.isin(np.arange(len(column)), strays), flaw, MEND)
        dense = np.zeros((len(column), width), values.dtype)
        dense[rows, places] = values
        return dense

    def _text_ids(self, name: str, text: pa.Array) -> Ids:
        """Integers that are written as on the command line, or end in ".0"."""
        found = pc.extract_regex(text.cast(pa.large_binary()), _INTEGER)
        self._refuse(name, found.is_null(), "has {}, which is not an integer,", _NOT_IDS)
        decimal, hexadecimal = (
            pc.if_else(pc.equal(pc.binary_length(digits), 0), "0", digits.cast(pa.string()))
            for digits in found.flatten()
        )
        whole = pc.if_else(
            pc.equal(hexadecimal, "0"),
            decimal.cast(_WHOLE),
            hexadecimal.cast(pa.uint64()).cast(_WHOLE),
        )
        low, high = (pa.scalar(bound, _WHOLE) for bound in (MIN_ID, MAX_UNSIGNED_ID))
        strays = pc.or_(pc.less(whole, low), pc.greater(whole, high))
        self._refuse(name, strays, "has {}, which takes over 64 bits,", _NOT_IDS)
        # A decimal is a two's complement integer, so its lowest word is the id of either sign.
        words = np.frombuffer(whole.buffers()[1], np.int64)
        return words[4 * whole.offset :: 4][: len(whole)].copy()

    def _float_ids(self, name: str, values: Array) -> Ids:
        """pandas turns a column of integers into floats as soon as one is missing."""
        self._refuse(name, values != np.trunc(values), "has {}, which is not an integer,", _NOT_IDS)
        self._refuse(
            name,
            np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1),
            f"has {{}}, whose last digits a {values.dtype} may have lost,",
            "write the ids from their source again, as integers or as text",
        )
        return values.astype(np.int64)

    def _filled(self, name: str, cure: str = MEND) -> pa.Array:
        column = self.plain(name)
        if column.null_count:
            self._refuse(name, column.is_null(), "has nothing", cure)
        return column

    def _refuse(self, name: str, flawed: pa.Array | Array, flaw: str, cure: str) -> None:
        """Raise for the first flawed row, if any. Its cell takes the place of `{}` in `flaw`."""
        if len(rows := np.flatnonzero(flawed)):
            cell = self.plain(name)[rows[0]]
            if is_text(cell.type):
                cell = repr(cell.as_buffer().to_pybytes()[:60].decode(errors="replace"))
            place = self.place_of(rows[0])
            raise InvalidInputError(f"{place} {flaw.format(cell)} in column {name!r}; {cure}")

    def place_of(self, row: int) -> str:
        return f"row {self.rows[row]} of {str(self.path)!r}, counted from 0,"

    def _wrong_type(self, name: str, cure: str) -> InvalidInputError:
        kind = self.columns[name].type
        return InvalidInputError(
            f"column {name!r} of {str(self.path)!r} has the wrong type {kind}; {cure}"
        )


def _stored_values(vectors: pa.Array) -> pa.Array:
    return vectors.field("values") if pa.types.is_struct(vectors.type) else vectors


def _to_numpy(numbers: pa.Array) -> Array:
    if pa.types.is_decimal(numbers.type):
        numbers = numbers.cast(pa.float64())
    values: Array = numbers.to_numpy(zero_copy_only=False)
    return values
