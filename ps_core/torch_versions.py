"""Which TorchRec and FBGEMM we have tested, and how we reach for what they do not promise.

The trainer and the replica share this. It looks only at packages that are imported already.
"""

import functools
import sys
import warnings
from typing import Any

from ps_core.errors import PSError

TESTED = {"torch": ("2.13", "2.14"), "fbgemm_gpu": ("1.8", "1.9"), "torchrec": ("1.8", "1.9")}


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", "unknown"))


@functools.cache
def check_version(package: str) -> None:
    """Warn, once, about an imported package of an untested version."""
    if ".".join(_version(package).split(".")[:2]) not in TESTED[package]:
        warnings.warn(
            f"raw-embedding-streaming is tested with {package} {' and '.join(TESTED[package])}, "
            f"not {_version(package)}; check the result, in a trainer with stream.verify()",
            stacklevel=2,
        )


def private(owner: object, name: str) -> Any:
    """An attribute that another version may lack."""
    try:
        return getattr(owner, name)
    except AttributeError:
        found = ", ".join(f"{p} {_version(p)}" for p in TESTED if p in sys.modules)
        tested = ", ".join(f"{p} {' or '.join(versions)}" for p, versions in TESTED.items())
        kind = getattr(owner, "__name__", type(owner).__name__)
        raise PSError(
            f"{kind} has no attribute {name!r}, which raw-embedding-streaming needs. "
            f"This is {found}; install a tested set: {tested}"
        ) from None
