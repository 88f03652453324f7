"""Taking back `trainer_hooks.install`, which lasts for a process that later tests share."""

from contextlib import contextmanager

from trainer_hooks.model import installation as state


@contextmanager
def installed(*arguments, **options):
    state.install(*arguments, **options)
    try:
        yield
    finally:
        uninstall()


def uninstall():
    """Streams that have been attached go on."""
    for handle in (*state._handles, *state._for_all):
        handle.remove()
    for module in list(state._triggers):
        state._disarm(module)
    registries = (state._handles, state._for_all, state._triggers, state._armed, state._parents)
    for registry in (*registries, state.installed):
        registry.clear()
