"""`backup` and `backups`. The work is in `ps_client.backup`."""

import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from ps_client import Client
from ps_client.backup.archive import Archive, Retention
from ps_client.backup.manifest import Backup
from ps_client.snapshots.history import LATEST
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.metrics import serve_metrics
from ps_core.units import format_size
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation
from ps_tools.cli.meter import logged, metering

_Url = Annotated[
    str, Argument(metavar="URL", help="A folder, or a file://, s3://, gs:// or az:// URL.")
]
_WATCHING = "With --watch"
_HOUR = 3600


def backup(
    invocation: Invocation,
    url: _Url,
    label: Annotated[
        str | None, Option("--label", metavar="LABEL", help=f"By default, {LATEST!r}.")
    ] = None,
    snapshot: Annotated[
        str | None, Option("--snapshot", metavar="NAME", help="In place of a label.")
    ] = None,
    keep: Annotated[int, Option(min=1, help="Keep this many backups.")] = Retention.count,
    keep_hours: Annotated[
        float, Option(min=0, help="And each for this long after a newer one was written.")
    ] = Retention.seconds / _HOUR,
    full: Annotated[bool, Option("--full", help="Write all rows, not only the changes.")] = False,
    watch: Annotated[bool, Option("--watch", help="Back up whenever the label moves.")] = False,
    interval: Annotated[
        float,
        Option(
            min=0, max=1e7, metavar="SECONDS", help="At most so often.", rich_help_panel=_WATCHING
        ),
    ] = 0,
    metrics_port: Annotated[
        int | None,
        Option(min=1, max=65535, help="Serve Prometheus metrics here.", rich_help_panel=_WATCHING),
    ] = None,
    metrics_host: Annotated[
        str, Option(help="Address for the metrics.", rich_help_panel=_WATCHING)
    ] = "127.0.0.1",
) -> None:
    """Write a snapshot to a bucket or a folder: all rows once, and then what has changed."""
    from ps_client.backup import watcher, writer  # PyArrow loads slowly

    if snapshot is not None and (label is not None or watch):
        raise InvalidInputError("--snapshot goes with neither --label nor --watch; leave one out")
    if not watch and (interval or metrics_port):
        raise InvalidInputError("--interval and --metrics-port are for --watch; add that")
    if not keep_hours >= 0 or not interval >= 0:
        raise InvalidInputError("--keep-hours and --interval must be numbers")
    archive = Archive(url, invocation.patience)
    if watch:  # which waits for shards that are absent
        patient = Client(invocation.address, invocation.model, timeout=invocation.patience)
        client = invocation.cleanup.enter_context(patient)
    else:
        client = invocation.connect_for_long()
    retention = Retention(keep, keep_hours * _HOUR)
    job = writer.Job(client, archive, LATEST if label is None else label, snapshot, retention, full)
    if not watch:
        with metering() as meter:
            taken = writer.back_up(job, meter)
        _report(invocation, archive, *taken)
        return
    if metrics_port:
        serve_metrics(metrics_host, metrics_port)
    try:
        for taken in watcher.watch(job, interval, logged):
            _report(invocation, archive, *taken)
            sys.stdout.flush()
    except KeyboardInterrupt:  # which SIGTERM raises too, and is how a watch is meant to end
        return


def _report(invocation: Invocation, archive: Archive, backup: Backup, written: bool) -> None:
    about = _describe(backup)
    if invocation.json:
        output.show_json({**about, "written": written})
        return
    what = f"snapshot {backup.snapshot!r}, which is {output.step_phrase(backup.progress)}"
    if written:
        rows, size = output.counted(about["rows_written"], "row"), about["bytes_written"]
        output.say(
            f"Backup {backup.number} in {archive.url} holds {what}. It wrote {rows} in "
            f"{format_size(size)}, and has {format_size(about['bytes'])} in all."
        )
    else:
        output.say(f"Backup {backup.number} in {archive.url} already holds {what}.")


def _describe(backup: Backup) -> dict[str, Any]:
    return {
        "number": backup.number,
        "model": backup.model,
        "snapshot": backup.snapshot,
        "time": backup.snapshot_time,
        "progress": asdict(backup.progress),
        "tables": len(backup.tables),
        "rows_written": sum(part.rows for part in backup.own_files),
        "bytes_written": sum(part.bytes for part in backup.own_files),
        "bytes": sum(part.bytes for part in backup.files),
    }


def list_backups(
    invocation: Invocation,
    url: _Url,
    verify: Annotated[
        bool, Option("--verify", help="Read every part, and fail if one is damaged.")
    ] = False,
) -> None:
    """List the backups in a bucket or a folder. It needs no server."""
    archive = Archive(url, invocation.patience)
    found, damage = dict(archive.newest_first()), {}
    if verify:
        from ps_client.backup.verification import find_damage  # PyArrow loads slowly

        with metering() as meter:
            damage = find_damage(
                archive, [b for b in found.values() if isinstance(b, Backup)], meter
            )
        found = {number: found[number] for number in archive.numbers() if number in found}
    listed: list[dict[str, Any]] = [
        {**_describe(each), "damage": [damage[part] for part in each.files if part in damage]}
        if isinstance(each, Backup)
        else {"number": number, "damage": [str(each)]}
        for number, each in sorted(found.items())
    ]
    if invocation.json:
        output.show_json(listed)
    else:
        headings = [">backup", "snapshot", ">step", "taken (UTC)", ">wrote", ">size", "state"]
        output.show(output.grid(headings, (_cells(each, verify) for each in listed)))
    for flaw in dict.fromkeys(flaw for each in listed for flaw in each["damage"]):
        output.warn(flaw)
    if damaged := sum(bool(each["damage"]) for each in listed):
        raise CorruptionError(
            f"{damaged} of {output.counted(len(listed), 'backup')} cannot be restored whole; "
            "`ps-inspect backup --full` writes one that owes nothing to these"
        )


def _cells(about: dict[str, Any], verified: bool) -> list[object]:
    state = "damaged" if about["damage"] else "sound" if verified else None
    if "snapshot" not in about:
        return [about["number"], *[None] * 5, state]
    sizes = map(format_size, (about["bytes_written"], about["bytes"]))
    step, taken = about["progress"]["step"], output.utc(about["time"])
    return [about["number"], about["snapshot"], step, taken, *sizes, state]
