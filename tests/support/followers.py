"""Starting a replica, and ways to leave a follower behind."""

from contextlib import contextmanager

import numpy as np

import serving_hooks
from ps_client import Client
from tests.support.servers import ServerProcess

SMALL_LOG = ("--log-size", "64KiB", "--cache-size", "1MiB")


def follow(model, client, **options):
    """A replica of the model that `client` reads."""
    return serving_hooks.follow(model, client.address, model_name=client.model, **options)


@contextmanager
def out_of_reach(server):
    """Move a lone server to a port that its followers do not know, and yield a client of it."""
    server.kill()
    hidden = ServerProcess(server.data_dir, *server.flags)
    try:
        with Client(hidden.start().address) as client:
            yield client
    finally:
        hidden.stop()
    server.start()


def overrun_the_log(client):
    """Write to another model until a server started with `SMALL_LOG` has trimmed all before."""
    with Client(client.address, "filler") as filler, filler.writer() as writer:
        filler.create_table("filler", 256)
        for step in range(40):
            ids = np.arange(200) + 200 * step
            writer.put("filler", ids, np.ones((200, 256), np.float32), step)
            writer.flush()
