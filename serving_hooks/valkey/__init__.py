"""`ps-valkey`: follows a parameter server into a Valkey or Redis cluster, or a single node."""

import sys
from importlib.util import find_spec


def main() -> None:
    if find_spec("redis") is None:
        sys.exit("ps-valkey: redis-py is missing; install 'raw-embedding-streaming[valkey]'")
    from serving_hooks.valkey.cli import app

    app(prog_name="ps-valkey")
