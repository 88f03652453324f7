"""The sizes past which a request is refused. docs/operations.md lists them for users."""

MIB = 1 << 20

MESSAGE_BYTES = 64 * MIB
ROW_BYTES = MIB
"""Of one row with its optimizer state."""
DIM = 65_536
NAME_BYTES = 512
KEY_BYTES = 4096
"""Of the text key of a row."""
STATE_FIELDS = 8
TENSOR_RANK = 32
COLUMN_SLICES = 256
IDS_PER_CALL = 1 << 20
"""On the wire. `Client` and `Writer` split larger calls."""
LOOKUP_TABLES = 1024
LOOKUP_BYTES = 32 * MIB
"""Of the exact rows of one call's ids, and of its bags."""
TABLES = 65_536
WORLD_SIZE = 16_384
SNAPSHOTS = 1024
LABELS = 64
"""Of one model."""
TAGS = 32
"""Of one snapshot."""
NOTE_BYTES = 1024
"""Of a tag's value as JSON, and of a promotion's message."""
TOKEN_LENGTH = 4096
"""A token travels as metadata, which gRPC begins to reject at 8 KiB in all."""

UNANNOUNCED_BYTES = 128 << 10
"""A writer announces a larger request, so that the server can make room for it first."""
BATCH_BYTES = 2 * MIB
"""What both ends aim for in one message: large enough for speed, and under gRPC's default 4 MB."""
