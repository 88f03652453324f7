"""Patches to a running process: moments at which it kills itself, and bugs to be caught."""

import functools
import os
import pkgutil
import signal
import threading
import time

CRASH_POINTS = {
    "write-back": "ps_server.engine.cold:ColdRows.ingest",
    "log trimming": "ps_server.engine.log:ChangeLog.trim",
    "log append": "ps_server.engine.log:ChangeLog.append",
    "recovery": "ps_server.engine.committer:Store._make_room",
    "snapshot": "ps_server.engine.cold:ColdRows.checkpoint",
    "rollback": "ps_server.admin.rollback:_fencing",
    "rollback copy": "ps_server.admin.rollback:_replace_tables",
}


def _wrap(target, wrapper):
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def trigger_path(data_dir):
    """Write "POINT:DELAY" here, and the shard gets SIGKILL that long after entering the point."""
    return data_dir.parent.with_name(data_dir.parent.name + ".crash")


def add_crash_points(data_dir):
    trigger = trigger_path(data_dir)

    def crashing(point, original, *arguments, **options):
        armed, _, delay = (trigger.read_text() if trigger.exists() else "").partition(":")
        if armed != point:
            return original(*arguments, **options)
        trigger.unlink(missing_ok=True)
        kill = functools.partial(os.kill, os.getpid(), signal.SIGKILL)
        threading.Timer(float(delay), kill).start()
        try:
            original(*arguments, **options)
        finally:
            kill()

    for point, target in CRASH_POINTS.items():
        _wrap(target, functools.partial(crashing, point))


def _forget_deletes(original, edits, table, ids, columns):
    original(edits, table, ids[1:], columns)


def _replay_nothing(original, log, after, **options):
    for _ in original(log, after, **options):
        pass
    log._cut(0, 0, "sabotage")
    log.head = after
    return ()


def _apply_any_batch(original, ingest, writer_id, batch):
    if batch.sequence:
        writer = ingest._catalog.writers[writer_id]
        if batch.sequence <= writer.sequence:
            checked = ingest._check(batch, lambda name: ingest._claimed(writer_id, name).schema)
            batch.sequence = writer.sequence
            with ingest._store.writing:
                ingest._commit(writer, batch, checked)
    return original(ingest, writer_id, batch)


def _wait_for_the_server(original, writer, step):
    original(writer, step)
    while step and not writer.stats().connected:
        time.sleep(0.01)


def _never_admit_a_loss(original, ingest, hello):
    hello.acknowledged = 0
    return original(ingest, hello)


def _publish_no_deletes(original, shared, place, table, block, encoding):
    return original(shared, place, table, block, encoding) if len(block.ids) else None


def _count_nothing(original, state, error):
    original(state, error)
    state.errors = 0


BUGS = {
    # promise: the process, the code that keeps the promise, its stand-in, and a fault that shows it
    "Exact": ("shard", "ps_server.state.edits:RowEdits.delete", _forget_deletes, "cut_connections"),
    "Durable": ("shard", "ps_server.engine.log:ChangeLog.replay", _replay_nothing, "kill_shard"),
    "Ordered": ("shard", "ps_server.state.batches:Ingest.write", _apply_any_batch, "late_batches"),
    "Fenced": (
        "shard",
        "ps_server.state.runs:Runs.fence ps_server.state.runs:Runs._contest",
        lambda *_: None,
        "old_run_returns",
    ),
    "Unblocking": (
        "trainer",
        "ps_client.writer:Writer.advance",
        _wait_for_the_server,
        "kill_shard",
    ),
    "Self-healing": (
        "shard",
        "ps_server.state.batches:Ingest.greet",
        _never_admit_a_loss,
        "wipe_shard",
    ),
    "Followable": (
        "shard",
        "ps_server.feed.subscriber:SharedEncodings.get",
        _publish_no_deletes,
        "cut_connections",  # a follower that is away for long gets a full copy, which hides the bug
    ),
    "Loud": ("trainer", "ps_client.sending.state:WriterState.report", _count_nothing, "kill_shard"),
}


def break_code(role):
    if promise := os.environ.get("CHAOS_BUG"):
        victim, targets, wrapper, _ = BUGS[promise]
        for target in targets.split() if victim == role else ():
            _wrap(target, wrapper)
