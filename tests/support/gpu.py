"""Ways to show a wait for the GPU, or a missing one."""

from contextlib import contextmanager

import torch


def lag(milliseconds=20):
    """Keep the current stream busy, so that what follows on it is only enqueued."""
    torch.cuda._sleep(milliseconds * 1_500_000)


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_host(state):
    return {key: value.cpu() for key, value in state.items()}
