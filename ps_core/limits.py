"""The sizes past which a request is refused. docs/operations.md lists them for users."""

MIB = 1 << 20

MESSAGE_BYTES = 64 * MIB
ROW_BYTES = MIB
"""The size of one row with its optimizer state."""
DIM = 65_536
NAME_BYTES = 512
KEY_BYTES = 4096
"""The size of a row's text key."""
STATE_FIELDS = 8
TENSOR_RANK = 32
COLUMN_SLICES = 256
IDS_PER_CALL = 1 << 20
"""The ids in one message. `Client` and `Writer` split larger calls."""
LOOKUP_TABLES = 1024
LOOKUP_BYTES = 32 * MIB
"""The size of one lookup's rows before encoding, and likewise of its pooled rows."""
TABLES = 65_536
WORLD_SIZE = 16_384
SNAPSHOTS = 1024
LABELS = 64
"""The labels of one model."""
TAGS = 32
"""The tags of one snapshot."""
NOTE_BYTES = 1024
"""The size of a tag's value as JSON, and of a promotion's message."""
TOKEN_LENGTH = 4096
"""A token travels as metadata, which gRPC begins to reject at 8 KiB in all."""

UNANNOUNCED_BYTES = 128 << 10
"""A writer announces a larger request, so that the server can make room for it first."""
BATCH_BYTES = 2 * MIB
"""What both ends aim for in one message: large enough for speed, and under gRPC's default 4 MB."""
