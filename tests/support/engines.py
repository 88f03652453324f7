"""A shard's engine in this process, without gRPC."""

import contextlib

from ps_core.placement import Placement
from ps_server.engine.directory import DataDirectory
from ps_server.engine.engine import Engine, EngineOptions


@contextlib.contextmanager
def opened(folder, **options):
    with contextlib.closing(DataDirectory(folder, Placement(), 0)) as directory:
        options = EngineOptions(1 << 22, 1 << 20, **options)
        with contextlib.closing(Engine(directory, options)) as engine:
            yield engine
