"""Ways in which a disk spoils a file."""

import os
import struct

_RECORD_HEADER = struct.Struct("<8xI12x")  # of which we need the payload's length


def flip_bit(path, rng, end=None):
    data = bytearray(path.read_bytes())
    data[rng.randrange(end or len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def cut_short(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size + 1))


def _record_starts(segment):
    data, starts = segment.read_bytes(), [0]
    while starts[-1] < len(data):
        (length,) = _RECORD_HEADER.unpack_from(data, starts[-1])
        starts.append(starts[-1] + _RECORD_HEADER.size + length)
    return starts[:-1]


def _zero(path, start, end):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(end - start))


def spoil_log(segments, rng):
    """Damage a recent record that has a whole one after it. Gives its segment, and how."""
    filled = [segment for segment in segments if segment.stat().st_size]
    # An end is where a later record starts, or the end of a segment that has another after it.
    ends = {path: [*_record_starts(path), path.stat().st_size] for path in filled[-3:]}
    ends[filled[-1]].pop()
    path = rng.choice([path for path, offsets in ends.items() if len(offsets) > 1])
    start, end = rng.choice(ends[path][:-1]), ends[path][-1]
    ways = {
        "a flipped bit": lambda: flip_bit(path, rng, end),
        "a zeroed header": lambda: _zero(path, start, start + _RECORD_HEADER.size),
        "a zeroed block": lambda: _zero(path, start, min(start + 4096, end)),
    }
    if path != filled[-1]:
        ways["a cut in a record"] = lambda: os.truncate(path, rng.randrange(end))
        ways["a cut between records"] = lambda: os.truncate(path, start)
        ways["a missing segment"] = path.unlink
    way = rng.choice(list(ways))
    ways[way]()
    return path, way
