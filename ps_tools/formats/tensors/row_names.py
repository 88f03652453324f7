"""Ids and keys that were saved as arrays of their own, as in `np.savez(ids=..., vectors=...)`."""

from dataclasses import replace

from ps_core.arrays import FLOAT_DTYPES
from ps_core.errors import InvalidInputError
from ps_tools.formats.hints import SAYS_ID, Hints
from ps_tools.formats.tensors.checkpoint import Checkpoint
from ps_tools.formats.tensors.layout import IDS, KEYS


def with_row_names(checkpoint: Checkpoint, hints: Hints) -> Checkpoint:
    """Put such an array under `KEY:ids` or `KEY:keys` of each matrix that has as many rows.

    Row numbers are not taken for ids while some array may hold the real ones.
    """
    entries = dict(checkpoint.entries)
    lengths = {
        key: entry.shape[0]
        for key, entry in entries.items()
        if len(entry.shape) == 2 and entry.dtype in FLOAT_DTYPES and key + IDS not in entries
    }
    id_column = hints.id_column or (
        None if hints.row_numbers else _infer_id_array(checkpoint, lengths, hints)
    )
    for name, suffix, kinds, what in (
        (id_column, IDS, "iu", "integers"),
        (hints.key_column, KEYS, "SU", "text"),
    ):
        if name is None:
            continue
        entry = entries.pop(name, None)
        owners = [key for key, length in lengths.items() if entry and entry.shape == (length,)]
        if not entry or entry.dtype.kind not in kinds or not owners:
            raise InvalidInputError(
                f"{str(checkpoint.path)!r} has no vector {name!r} of {what} with an element for "
                "each row of a matrix; check its name, type and shape"
            )
        entries |= {key + suffix: entry for key in owners}
    return replace(checkpoint, entries=entries)


def _infer_id_array(checkpoint: Checkpoint, lengths: dict[str, int], hints: Hints) -> str | None:
    """The arrays of a module, whose keys have dots, are its buffers and never name its rows."""
    loose = {key: n for key, n in lengths.items() if "." not in key and key != "weight"}
    rivals = [
        key
        for key, entry in checkpoint.entries.items()
        if entry.dtype.kind in "iu"
        and "." not in key
        and ":" not in key
        and entry.shape in [(length,) for length in loose.values()]
    ]
    if not rivals:
        return None
    called_ids = [key for key in rivals if SAYS_ID.search(key)]
    if len(called_ids) == len(loose) == 1:
        return called_ids[0]
    raise InvalidInputError(
        f"{str(checkpoint.path)!r} has {rivals[0]!r}, which may hold the ids of a matrix's rows; "
        "pass --id-column with the array that does, or --row-numbers if none does"
    )
