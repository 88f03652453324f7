import contextlib

import pytest

from tests.support.engines import opened
from tests.support.raw import RawWriter, raw_stub


@pytest.fixture
def engine(tmp_path):
    with opened(tmp_path / "data") as engine:
        yield engine


@pytest.fixture
def stub(shared_server):
    with raw_stub(shared_server.address) as stub:
        yield stub


@pytest.fixture
def join(stub, model_name):
    """Opens a Write stream, by default to the shared server."""
    with contextlib.ExitStack() as streams:

        def join(*arguments, to=stub, **options):
            writer = RawWriter(to, model_name, *arguments, **options)
            streams.callback(writer.leave)
            return writer

        yield join
