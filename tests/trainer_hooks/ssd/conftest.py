from contextlib import ExitStack

import pytest

import trainer_hooks


@pytest.fixture
def open_bags(tmp_path):
    """Makes modules, in directories known by name, and closes them after the test."""
    with ExitStack() as stack:

        def make(*tables, name="kvdb", **options):
            bags = trainer_hooks.SSDEmbeddingBags(tables, tmp_path / name, **options)
            return stack.enter_context(bags)

        yield make
