"""Reads a server's tables back as tensors, to compare them with a `state_dict`."""

import numpy as np

from ps_core.arrays import as_array


def stored_tensor(client, table, **options):
    batches = list(client.scan(table.name, **options))
    rows = np.concatenate([np.empty((0, table.dim), table.dtype), *(b.rows for b in batches)])
    assert len(rows) == table.num_rows, f"{table.name} has {len(rows)} of {table.num_rows} rows"
    return table.to_tensor(rows)


def stored_state(client, **options):
    tables = [table for table in client.tables(**options) if table.state_key]
    return {table.state_key: stored_tensor(client, table, **options) for table in tables}


def copy_of(state):
    return {key: as_array(value).copy() for key, value in state.items()}


def assert_same_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for key, value in expected.items():
        value, other = as_array(value), as_array(found[key])
        assert (other.shape, other.dtype) == (value.shape, value.dtype), key
        assert other.tobytes() == value.tobytes(), f"{key} differs"


def assert_server_has(client, state, **options):
    assert_same_bits(stored_state(client, **options), state)
