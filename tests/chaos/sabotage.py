"""Patches to a running process: moments at which it kills itself, and bugs to be caught."""

import functools
import os
import pkgutil
import signal
import threading
import time

CRASH_POINTS = {
    "write-back": "ps_server.engine.cold_store:ColdStore.install",
    "changed ids": "ps_server.engine.changed_ids:ChangedIds.write",
    "log trimming": "ps_server.engine.log:ChangeLog.trim",
    "log append": "ps_server.engine.log:ChangeLog.append",
    "recovery": "ps_server.engine.committer:Committer._make_room",
    "snapshot": "ps_server.engine.cold:ColdRows.checkpoint",
    "rollback": "ps_server.state.rollback:lock",
    "rollback copy": "ps_server.snapshots.rollback:_replace_tables",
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


def _replay_nothing(original, directory, **options):
    for segment in original(directory, **options):
        segment.path.unlink()
    return []


def _apply_any_batch(original, writes, writer_id, batch, transaction):
    from ps_server.state import batches, runs

    catalog = transaction.catalog
    writer = runs.admitted_writer(catalog, writer_id)
    if batch.sequence <= writer.sequence:
        schemas = {
            name: catalog.tables[c.table].schema for name, c in catalog.claims_of(writer_id).items()
        }
        checked = batches.check(batch, schemas.get, writes._shard.membership)
        batch.sequence = writer.sequence
        lookup = transaction.lookup
        transaction.commit(batches.store(catalog, lookup, writer, batch, checked, followed=True))
    return original(writes, writer_id, batch, transaction)


def _wait_for_the_server(original, writer, step):
    original(writer, step)
    while step and not writer.stats().connected:
        time.sleep(0.01)


def _publish_no_deletes(original, blocks, encoding):
    return original([(table, block) for table, block in blocks if len(block.ids)], encoding)


def _count_nothing(original, state, error):
    original(state, error)
    state.errors = 0


def _copy_half(original, queue):
    """It spares the trainer's state, whose checksum would make `resume` refuse the snapshot."""
    for lane, ids in original(queue):
        yield lane, ids if lane.table.schema.name == "trainer_state" else ids[::2]


def _switch_piece_by_piece(original, stage, write, *, afterwards=False):
    write.apply(*write.arrays)


def _forget_changed_ids(original, *arguments, **options):
    from ps_server.engine.changed_ids import OutOfReachError

    raise OutOfReachError


BUGS = {
    # promise: the process, the code that keeps the promise, its stand-in, and a fault that shows it
    "Exact": ("shard", "ps_server.state.edits:RowEdits.delete", _forget_deletes, "cut_connections"),
    "Durable": ("shard", "ps_server.engine.recovery:recover", _replay_nothing, "kill_shard"),
    "Ordered": ("shard", "ps_server.rpc.writes:Writes._write", _apply_any_batch, "late_batches"),
    "Fenced": (
        "shard",
        "ps_server.state.runs:fence ps_server.state.runs:_Joining._contest",
        lambda *_: None,
        "old_run_returns",
    ),
    "Unblocking": (
        "trainer",
        "ps_client.writer.writer:Writer.advance",
        _wait_for_the_server,
        "kill_shard",
    ),
    "Self-healing": (
        "shard",
        "ps_server.state.runs:has_lost_batches ps_server.state.losses:must_refill",
        lambda *_: False,
        "wipe_shard",
    ),
    "Followable": (
        "shard",
        "ps_server.feed.tailer:encode_changes",
        _publish_no_deletes,
        "cut_connections",  # a follower that is away for long catches up, which hides the bug
    ),
    "Loud": ("trainer", "ps_client.writer.state:WriterState.report", _count_nothing, "kill_shard"),
    "Resumable": (
        "rank",
        "ps_client.writer.shard_queue:ShardQueue.unread",
        _copy_half,
        "kill_and_resume",
    ),
    "Atomic": (
        "replica",
        "serving_hooks.replica.stage:Stage.add",
        _switch_piece_by_piece,
        "move_label",
    ),
    "Proportional": (
        "shard",
        "ps_server.engine.engine:Engine.check_reach",
        _forget_changed_ids,
        "follower_outstays_log",
    ),
    "Preserved": (
        "shard",
        "ps_server.state.history:to_preserve",
        lambda *_: None,
        "overwrite_model",
    ),
    "Movable": (
        "shard",
        "ps_server.state.entries:Model.check_writable",
        lambda *_, **__: None,
        "kill_mover_at_each_stage",
    ),
}


def break_code(role):
    if promise := os.environ.get("CHAOS_BUG"):
        victim, targets, wrapper, _ = BUGS[promise]
        for target in targets.split() if victim == role else ():
            _wrap(target, wrapper)
