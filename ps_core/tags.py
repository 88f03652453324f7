"""A snapshot's tags: names with a number, a text or a flag each, which travel as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from ps_core import limits, names
from ps_core.errors import InvalidInputError

TagValue = str | int | float | bool
REMOVED = "null"


def encode(tags: Mapping[str, Any] | None) -> dict[str, str]:
    """A value of None removes its tag. NumPy's scalars and tensors of one element are numbers."""
    if not isinstance(tags, Mapping | None):
        raise InvalidInputError(f"tags are a dictionary, like {{'loss': 0.41}}, not {tags!r}")
    encoded = {}
    for key, value in (tags or {}).items():
        try:
            plain = value.item() if hasattr(value, "item") else value
        except (ValueError, RuntimeError):  # an array or a tensor of several elements
            plain = value
        if not isinstance(plain, TagValue | None):
            raise InvalidInputError(
                f"tag {key!r} is a {type(value).__name__}; give one number, a text or a bool"
            )
        encoded[key] = json.dumps(plain)
    check(encoded)
    return encoded


def check(encoded: Mapping[str, str]) -> None:
    if len(encoded) > limits.TAGS:
        raise InvalidInputError(f"a snapshot has at most {limits.TAGS} tags; leave some out")
    for key, text in encoded.items():
        names.check_name(key, "tag")
        if len(text.encode()) > limits.NOTE_BYTES:
            raise InvalidInputError(f"tag {key!r} takes over {limits.NOTE_BYTES} bytes; shorten it")
        try:
            fits = isinstance(json.loads(text), TagValue | None)
        except (ValueError, RecursionError):
            fits = False
        if not fits:
            raise InvalidInputError(f"tag {key!r} is no number, text or bool in JSON")
