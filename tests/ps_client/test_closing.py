"""What a writer sends when it is closed before anything else has started it."""

import pytest

from tests.support.tables import DictSource, contents, random_rows


@pytest.fixture
def source():
    source = DictSource(dim=4)
    source.set(range(50), random_rows(50, 4))
    return source


@pytest.mark.parametrize("repair", [False, True])
def test_closing_sends_a_source_that_was_only_tracked(any_client, source, repair):
    with any_client.writer() as writer:
        writer.track(source, repair=repair)
    assert contents(any_client, "t") == source.rows
    assert any_client.progress().settled


def test_a_block_that_fails_begins_no_full_send(client, source):
    with pytest.raises(KeyError), client.writer() as writer:
        writer.track(source)
        raise KeyError
    assert client.tables() == []
