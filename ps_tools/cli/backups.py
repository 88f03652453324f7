"""`backup` and `backups`. The work is in `ps_client.backup`."""

from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ps_client import Client
from ps_client.backup import registry
from ps_client.backup.archive import Archive, Retention, models_at
from ps_client.backup.manifest import Backup, DataFile, SavedSnapshot
from ps_client.snapshots.history import LATEST
from ps_client.sources.residence import for_model
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    PSError,
    UnavailableError,
)
from ps_core.key_tables import holds_keys
from ps_core.names import check_name
from ps_core.units import format_size
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Yes, confirm
from ps_tools.cli.meter import logged, metering
from ps_tools.cli.models import no_models
from ps_tools.cli.watching import MetricsHost, MetricsPort, report_until_stopped, watch_option
from ps_tools.mobility import recovery

if TYPE_CHECKING:
    from ps_client.backup.writer import Job, Outcome

_Url = Annotated[
    str, Argument(metavar="URL", help="A folder, or a file://, s3://, gs:// or az:// URL.")
]
_HOUR = 3600
_PROMOTIONS_SHOWN = 3


def backup(
    invocation: Invocation,
    url: _Url,
    label: Annotated[
        str | None, Option("--label", metavar="LABEL", help="Only this label's snapshot.")
    ] = None,
    snapshot: Annotated[
        str | None, Option("--snapshot", metavar="NAME", help="Only this snapshot.")
    ] = None,
    keep: Annotated[
        int, Option(min=1, help="Keep this many backups and recent snapshots.")
    ] = Retention.count,
    keep_hours: Annotated[
        float, Option(min=0, help="Also keep each backup for this long after the next.")
    ] = Retention.seconds / _HOUR,
    full: Annotated[bool, Option("--full", help="Write all rows, not only the changes.")] = False,
    all_models: Annotated[
        bool, Option("--all-models", help="Every model of the fleet, each in a folder at the URL.")
    ] = False,
    watch: Annotated[bool, Option("--watch", help="Back up whenever the history changes.")] = False,
    recover: Annotated[
        bool, watch_option("--recover", help="With --watch, refill shards that have lost history.")
    ] = False,
    interval: Annotated[
        float,
        watch_option(
            min=0,
            max=1e7,
            metavar="SECONDS",
            help="With --watch, the least seconds between uploads.",
        ),
    ] = 0,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
) -> None:
    """Write `latest` and all labelled snapshots to a bucket or a folder: all rows once, and then
    what has changed."""
    from ps_client.backup import watcher, writer  # PyArrow loads slowly

    if snapshot is not None and (label is not None or watch or all_models):
        raise InvalidInputError(
            "--snapshot goes with none of --label, --watch and --all-models; leave one out"
        )
    if not watch and (interval or metrics_port or recover):
        raise InvalidInputError(
            "--interval, --metrics-port and --recover are for --watch; add that"
        )
    if not keep_hours >= 0 or not interval >= 0:
        raise InvalidInputError("--keep-hours and --interval must be numbers")
    if label is not None:
        check_name(label, "label")
    root, retention = Archive(url, invocation.patience), Retention(keep, keep_hours * _HOUR)
    if not watch:
        job = writer.Job(invocation.connect_for_long(), root, label, snapshot, retention, full)
        if all_models:
            _back_up_all(invocation, url, job)
        else:
            _report(invocation, _back_up(invocation, url, job, shared=False))
        return
    job = writer.Job(invocation.connect_for_watch(), root, label, None, retention, full)
    refill = partial(_recover, url) if recover else None
    outcomes = watcher.watch(watcher.Watch(job, url, logged, interval, all_models, refill))
    report_until_stopped(outcomes, partial(_report, invocation), metrics_host, metrics_port)


def _recover(url: str, client: Client) -> recovery.Recovery:
    done = recovery.recover(client, url, logged, unattended=True)
    for warning in done.warnings:
        output.warn(f"model {done.model!r}: {warning}")
    return done


def _back_up(invocation: Invocation, url: str, job: "Job", *, shared: bool) -> "Outcome":
    from ps_client.backup.writer import back_up

    archive = Archive.of_model(url, job.client.model, invocation.patience, shared=shared)
    with metering() as meter, job.lease:
        return back_up(replace(job, archive=archive), meter)


def _back_up_all(invocation: Invocation, url: str, job: "Job") -> None:
    """One model's failure does not keep the others from their backups."""
    from ps_client.backup.writer import NothingToBackUpError

    models, failed = [model.name for model in job.client.models()], []
    if not models:
        raise no_models(job.client)
    for model in models:
        try:
            with for_model(job.client, model) as client:
                own = replace(job, client=client)
                _report(invocation, _back_up(invocation, url, own, shared=True))
        except PSError as error:
            output.warn(f"model {model!r} was not backed up: {error}")
            failed += [] if isinstance(error, NothingToBackUpError) else [error]
    if failed:
        raise UnavailableError(f"{len(failed)} of {output.counted(len(models), 'model')} failed")


def _report(invocation: Invocation, outcome: "Outcome") -> None:
    backup, files = outcome.backup, outcome.files
    about = {**_describe(outcome.url, backup), **(_written(files) if outcome.commits else {})}
    info, others = backup.info(backup.main), len(backup.snapshots) - 1
    what = f"snapshot {info.name!r}, which is {output.step_phrase(info.progress)}"
    what += f", and {output.counted(others, 'other')}" * bool(others)
    if backup.retired:
        news = "notes that its model was retired"
    elif outcome.commits:
        rows, size = output.counted(about["rows_written"], "row"), about["bytes_written"]
        total = format_size(about["bytes"])
        news = f"holds {what}. It wrote {rows} in {format_size(size)}, and has {total} in all"
    else:
        news = f"already holds {what}"
    about["written"] = bool(outcome.commits)
    invocation.answer(about, f"Backup {backup.number} in {outcome.url} {news}.")


def _written(files: Collection[DataFile]) -> dict[str, int]:
    return {
        "rows_written": sum(part.rows for part in files),
        "bytes_written": sum(part.bytes for part in files),
    }


def _describe(url: str, backup: Backup) -> dict[str, Any]:
    history, main = backup.history, backup.info(backup.main)
    return {
        "number": backup.number,
        "model": backup.model,
        "url": url,
        "snapshot": main.name,
        "time": main.time,
        "progress": asdict(main.progress),
        "tables": sum(not holds_keys(name) for name in backup.main.tables),
        **_written(backup.own_files),
        "bytes": sum(part.bytes for part in backup.files),
        "retired": backup.retired,
        "snapshots": [
            {
                **asdict(backup.info(each)),
                "labels": history.labels_on(each.name),
                "bytes": sum(part.bytes for part in each.files),
            }
            for each in backup.snapshots
        ],
        "labels": [asdict(label) for label in history.labels.values()],
    }


def list_backups(
    invocation: Invocation,
    url: _Url,
    verify: Annotated[
        bool, Option("--verify", help="Read every part, and fail if one is damaged.")
    ] = False,
    forget: Annotated[
        str | None,
        Option(
            "--forget",
            metavar="SNAPSHOT",
            help="First let this snapshot expire, though it has a label or ends a lineage.",
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """List the backups in a bucket or a folder, with their snapshots and labels. It needs no
    server."""
    patience = invocation.patience
    models = [invocation.model] if invocation.model else models_at(url, patience)
    archives = [Archive.of_model(url, each, patience) for each in models] or [
        Archive(url, patience)
    ]
    if len(archives) > 1:  # a model whose first backup was killed has none
        archives = [each for each in archives if each.numbers()] or archives
    if forget is not None:
        _forget(archives[0] if len(archives) == 1 else Archive.of_sole_model(url), forget, yes)
    listed = [each for archive in archives for each in _list(invocation, archive, verify)]
    invocation.answer(listed)
    for flaw in dict.fromkeys(flaw for each in listed for flaw in each["damage"]):
        output.warn(flaw)
    if damaged := sum(bool(each["damage"]) for each in listed):
        raise CorruptionError(
            f"{damaged} of {output.counted(len(listed), 'backup')} cannot be restored whole; "
            "`ps-inspect backup --full` writes anew the snapshots that the shards still have"
        )


def _forget(archive: Archive, snapshot: str, yes: bool) -> None:
    backup = registry.without(archive.newest(), snapshot)
    confirm(f"Let snapshot {snapshot!r} of model {backup.model!r} expire from the backup?", yes)
    if not archive.commit(backup):
        raise ConflictError("another backup came first; try again")


def _list(invocation: Invocation, archive: Archive, verify: bool) -> list[dict[str, Any]]:
    """One model's backups, which it shows unless JSON is wanted."""
    found, damage = dict(archive.newest_first()), {}
    if verify:
        from ps_client.backup.verification import find_damage  # PyArrow loads slowly

        with metering() as meter:
            damage = find_damage(
                archive, [b for b in found.values() if isinstance(b, Backup)], meter
            )
        found = {number: found[number] for number in archive.numbers() if number in found}
    listed: list[dict[str, Any]] = [
        {**_describe(archive.url, each), "damage": [damage[p] for p in each.files if p in damage]}
        if isinstance(each, Backup)
        else {"number": number, "url": archive.url, "damage": [str(each)]}
        for number, each in sorted(found.items())
    ]
    if not invocation.json:
        headings = [">backup", "snapshot", ">step", "taken (UTC)", ">wrote", ">size", "state"]
        output.show(output.grid(headings, (_cells(each, verify) for each in listed)))
        if found and isinstance(newest := found[max(found)], Backup):
            _show_contents(archive, newest, damage)
    return listed


def _cells(about: dict[str, Any], verified: bool) -> list[object]:
    state = "damaged" if about["damage"] else "sound" if verified else None
    if "snapshot" not in about:
        return [about["number"], *[None] * 5, state]
    sizes = map(format_size, (about["bytes_written"], about["bytes"]))
    step, taken = about["progress"]["step"], output.utc(about["time"])
    return [about["number"], about["snapshot"], step, taken, *sizes, state]


def _show_contents(archive: Archive, backup: Backup, damage: Collection[DataFile]) -> None:
    history = backup.history

    def cells(saved: SavedSnapshot) -> list[object]:
        info = backup.info(saved)
        notes = {
            "abandoned": info.abandoned and not saved.final,
            "last of a lost history": saved.final,
            "damaged": any(part in damage for part in saved.files),
        }
        tags = output.pairs(info.tags)
        about = info.name, info.progress.step, info.parent, info.lineage
        return [*about, history.labels_on(info.name), tags, list(filter(notes.get, notes))]

    model = f"model {backup.model!r}" + ", which was retired," * backup.retired
    output.say("", f"Backup {backup.number} of {model} in {archive.url} holds:")
    headings = ["snapshot", ">step", "parent", "lineage", "labels", "tags", "notes"]
    output.show(output.grid(headings, map(cells, backup.snapshots)))
    promotions = [
        [name, each.snapshot, output.utc(each.time), each.author or None, each.message or None]
        for name, label in history.labels.items()
        for each in label.history[-_PROMOTIONS_SHOWN:]
        if name != LATEST
    ]
    if promotions:
        output.say("", output.grid(["label", "moved to", "at (UTC)", "by", "message"], promotions))
    output.say("")
