"""The two compiled loops of a lookup, each over all its tables, and without the GIL.

They go by addresses, since Numba takes longer to unpack a list of arrays than to do the work. The
caller keeps that memory in place, and has checked all counts. Most of their time would be spent
waiting for memory, so they ask for it some ids ahead.

Numba's cache does not notice a change to what they call in other files: touch this one then.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ps_core.arrays import Array, Ids
from ps_core.id_map import ABSENT, find_cell, home_cell
from ps_core.jit import compiled
from ps_core.row_loops import from_half, halve_row, quantize_row
from ps_server.state.records import MISSING

NO_ROW = ABSENT - 1
"""As an address: the id has no row. So has one with any lower number, as the hot rows give."""
FLOAT32, FLOAT16, BFLOAT16, OTHER = range(4)
"""A table's type."""
EXACT, HALVES = -1, 0
"""A table's encoding, unless that is its number of levels."""

_AHEAD = 24
_LINE = 64
_HEADER = 16
"""What most records have before their row."""


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _word(_: Any, address: Any) -> Any:
    """The int64 at any address, aligned or not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()), align=1)

    return types.int64(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> Any:
    """Any number is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read_as_data = (number(0), number(2), number(1))  # into the second-level cache
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *to_read_as_data])

    return types.void(types.int64), generate


@partial(compiled, nogil=True)
def find_rows(indexes: Ids, ids: Ids, counts: Ids, addresses: Ids) -> int:
    """Give the ids whose address is ABSENT that of their record. Returns how many have none yet.

    `indexes` has, for each layer, its arena's address and then each table's `IdMap.location`.
    """
    tables, waiting = len(counts), (addresses == ABSENT).sum()
    for layer in range(0, len(indexes), 1 + 2 * tables):
        stop = 0
        for table in range(tables if waiting else 0):
            start, stop = stop, stop + counts[table]
            base, size = indexes[layer + 1 + 2 * table], indexes[layer + 2 + 2 * table]
            cells = numba.carray(_pointer(base), (size, 2), np.int64)
            for index in range(start - _AHEAD, stop):
                ahead = index + _AHEAD
                if ahead < stop and addresses[ahead] == ABSENT:
                    _prefetch(base + 16 * home_cell(ids[ahead], size - 1))
                if index >= start and addresses[index] == ABSENT:
                    offset = cells[find_cell(cells, ids[index]), 1]
                    addresses[index] = offset if offset < 0 else indexes[layer] + offset
                    waiting -= offset != ABSENT
    return int(waiting)


@compiled
def _widen(address: int, kind: int, row: Array) -> None:
    halves = numba.carray(_pointer(address), len(row), np.uint16)
    if kind == FLOAT16:
        for column in range(len(row)):
            row[column] = from_half(np.int32(halves[column]))
    else:
        for column in range(len(row)):
            row[column] = np.int32(halves[column] << 16).view(np.float32)


@partial(compiled, nogil=True)
def write_rows(
    forms: Ids,
    layouts: Ids,
    addresses: Ids,
    steps: Ids,
    raw_ids: Ids,
    counts: Ids,
    lengths: Array,
    weights: Array,
    mean: bool,
    scratch: Array,
    values: Array,
    overflowed: Array,
) -> tuple[int, int]:
    """Fill zeros with a matrix for each table: `counts` rows or, with `lengths`, sums of bags.

    `forms` has each table's type, dim, bytes in a stored row, encoding, and bytes in a written row.
    `layouts` has a line for each table, with where its own lines begin and end. Those have a
    layout's slices, whether it has raw ids, and where its row starts. `scratch` holds three of the
    widest rows.

    An address is a record's until its step and raw id have been taken here, and then its row's, or
    that of the row's exact copy. Returns how many bytes it has filled, or -1 at a record of a
    layout that is not listed, and how many rows it has listed as overflowed.
    """
    base, spare = np.int64(values.ctypes.data), np.int64(scratch.ctypes.data)
    target, index, written, spoilt = base, 0, 0, 0
    for table in range(len(counts)):
        kind, dim, size = forms[table, 0], forms[table, 1], forms[table, 2]
        levels, width = forms[table, 3], forms[table, 4]
        total = numba.carray(_pointer(spare), dim, np.float32)
        widened = numba.carray(_pointer(spare + 4 * dim), dim, np.float32)
        codes = numba.carray(_pointer(spare + 8 * dim), dim + 1, np.uint8)
        codes[dim] = 0
        for _ in range(counts[table]):
            length = np.int64(lengths[written]) if len(lengths) else 1
            row, has_row = total, len(lengths) > 0
            for column in range(dim if len(lengths) else 0):
                total[column] = 0
            for _ in range(length):
                ahead = addresses[min(index + _AHEAD, len(addresses) - 1)]
                for offset in range(0, min(_HEADER + size, 8 * _LINE) + _LINE - 1, _LINE):
                    _prefetch(ahead + offset)
                source, index = addresses[index], index + 1
                if source < 0:
                    continue
                if steps[index - 1] < 0:
                    layout = layouts[table, 0] + (_word(source) & 0xFFFFFFFF)
                    if layout >= layouts[table, 1]:
                        return -1, 0
                    step = _word(source + 8)
                    for part in range(1, layouts[layout, 0]):
                        step = min(step, _word(source + 8 + 8 * part))
                    if step == MISSING:
                        addresses[index - 1] = NO_ROW
                        continue
                    source += layouts[layout, 2]
                    addresses[index - 1], steps[index - 1] = source, step
                    if layouts[layout, 1]:
                        raw_ids[index - 1] = _word(source - 8)
                if levels == EXACT and not len(lengths):
                    if source != target:
                        _copy(target, source, size)
                        addresses[index - 1] = target
                    continue
                if kind != FLOAT32:
                    _widen(source, kind, widened)
                    source = spare + 4 * dim
                term = numba.carray(_pointer(source), dim, np.float32)
                if len(lengths):
                    weight = weights[index - 1] if len(weights) else np.float32(1)
                    for column in range(dim):
                        total[column] += weight * term[column]
                else:
                    row, has_row = term, True
            for column in range(dim if mean and length else 0):
                total[column] /= np.float32(length)
            if has_row:
                fits = True
                if levels == EXACT:
                    _copy(target, spare, width)
                elif levels == HALVES:
                    fits = halve_row(row, numba.carray(_pointer(target), dim, np.uint16))
                else:
                    fused = numba.carray(_pointer(target), width, np.uint8)
                    fits = quantize_row(row, levels, codes, fused)
                    for byte in range(0 if fits else width):
                        fused[byte] = 0
                if not fits:
                    overflowed[spoilt] = written
                    spoilt += 1
            target, written = target + width, written + 1
        target += -(target - base) % 8
    return int(target - base), spoilt
