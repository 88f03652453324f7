"""`mirror`, `move` and `recover`. The work is in `ps_tools.mobility`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated

from typer import Argument, Option

from ps_client import Client
from ps_client.backup.archive import models_at
from ps_client.sources import residence
from ps_core.errors import InvalidInputError, NotFoundError, PSError
from ps_tools.cli import output
from ps_tools.cli.destination import ToFile, destination_credentials
from ps_tools.cli.invocation import Invocation, Yes, confirm
from ps_tools.cli.meter import logged, metering
from ps_tools.cli.models import no_models, unknown_model
from ps_tools.cli.watching import MetricsHost, MetricsPort, report_until_stopped
from ps_tools.mobility import move as moves
from ps_tools.mobility import recovery
from ps_tools.mobility.mirror import Mirror, Update
from ps_tools.mobility.watch import watch as watch_models

_AllModels = Annotated[bool, Option("--all-models", help="Every model, and not only --model.")]


def mirror(
    invocation: Invocation,
    to: Annotated[str, Option(metavar="HOST:PORT", help="Any shard of the other fleet.")],
    all_models: _AllModels = False,
    watch: Annotated[bool, Option("--watch", help="Go on whenever the source changes.")] = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    to_token_file: ToFile = None,
    to_tls_ca: ToFile = None,
    to_tls_cert: ToFile = None,
    to_tls_key: ToFile = None,
) -> None:
    """Keep another fleet's snapshots and labels equal to this one's, by sending what changed."""
    if metrics_port and not watch:
        raise InvalidInputError("--metrics-port is for --watch; add that")
    credentials = destination_credentials(to_token_file, to_tls_ca, to_tls_cert, to_tls_key)
    if watch:
        source = invocation.connect_for_watch()
        target = invocation.connect_for_watch(to, credentials)
    else:
        source = invocation.connect_for_long()
        target = invocation.connect_for_long(to, None, credentials, stay=True)

    def models() -> list[str]:
        return [each.name for each in source.models()] if all_models else [source.model]

    if watch:
        updates = watch_models(source, target, models, logged)
        report = partial(_report_update, invocation)
        report_until_stopped(updates, report, metrics_host, metrics_port)
        return
    if not (names := models()):
        raise no_models(source)

    def mirror_once(model: str) -> None:
        with residence.for_model(source, model) as here, metering() as meter:
            if not here.snapshots() and (len(names) == 1 or not here.tables()):
                raise NotFoundError(f"model {model!r} has no snapshot to mirror; take one")
            with residence.staying(target, model) as there:
                update = Mirror(here, there, meter).update()
        _report_update(invocation, update)

    _for_each(names, mirror_once)


def _for_each(models: list[str], work: Callable[[str], None]) -> None:
    """A model's failure does not stop the work on the others. The last failure is raised."""
    failures = []
    for model in models:
        try:
            work(model)
        except PSError as error:
            failures.append(error)
    for failure in failures[:-1]:
        output.warn(str(failure))
    if failures:
        raise failures[-1]


def _report_update(invocation: Invocation, update: Update) -> None:
    labels = "".join(f" {name} is {at}." for name, at in update.labels.items())
    copied = (
        f"Model {update.model!r}: copied {output.counted(len(update.copied), 'snapshot')} in "
        f"{output.counted(update.rows, 'row')}, and deleted {len(update.deleted)}.{labels}"
    )
    current = f"The mirror of model {update.model!r} is up to date."
    invocation.answer(asdict(update), copied if update else current)


def move(
    invocation: Invocation,
    to: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Any shard of the new fleet.")
    ] = None,
    yes: Yes = False,
    cancel: Annotated[
        bool, Option("--cancel", help="Take writes here again, after a move that was cut short.")
    ] = False,
    to_token_file: ToFile = None,
    to_tls_ca: ToFile = None,
    to_tls_cert: ToFile = None,
    to_tls_key: ToFile = None,
) -> None:
    """Move every model, or that of --model, to another fleet. If cut short, run it again."""
    if bool(to) == cancel:
        raise InvalidInputError("give either --to with the new fleet's address, or --cancel")
    keep, source = invocation.cleanup.enter_context, invocation.connect_for_long(stay=True)
    known = [each.name for each in source.models()]
    if invocation.model is not None and invocation.model not in known:
        raise unknown_model(source)
    if not known:
        raise no_models(source)
    names = known if invocation.model is None else [invocation.model]
    sources = [keep(residence.staying(source, name)) for name in names]
    if cancel:
        _cancel(invocation, sources)
        return
    credentials = destination_credentials(to_token_file, to_tls_ca, to_tls_cert, to_tls_key)
    target = invocation.connect_for_long(to, None, credentials, stay=True)
    what = f"model {names[0]!r}" if len(names) == 1 else output.counted(len(names), "model")
    shards = output.counted(len(target.placement()), "shard")
    confirm(f"Move {what} to the {shards} at {to}, and send all clients there?", yes, always=True)
    with metering() as meter:
        begun = [moves.Move(s, keep(residence.staying(target, s.model)), meter) for s in sources]
        if len(begun) > 1:  # Copy the bulk of every model before any model is switched.
            for each in begun:
                each.prepare()
        done = []
        for each in begun:
            each.prepare()
            done.append(each.finish())
    for moved in (moved for moved in done if moved.destination != residence.addresses(target)):
        output.warn(
            f"model {moved.model!r} had already left for {moved.destination}; if that move was "
            "cut short, finish it with that address"
        )
    lines = [
        f"Model {m.model!r} is at {m.destination}, after {output.counted(m.rows, 'row')} sent."
        for m in done
    ]
    advice = "Keep the old fleet running until every client has been given the new address."
    invocation.answer(map(asdict, done), *lines, advice)


def _cancel(invocation: Invocation, sources: list[Client]) -> None:
    cancelled = [source.model for source in sources if moves.cancel(source)]
    lines = [f"Model {model!r} takes writes here again." for model in cancelled]
    none = "No move can be cancelled. One that has switched is finished with --to."
    invocation.answer({"cancelled": cancelled}, *lines or [none])


def recover(
    invocation: Invocation,
    url: Annotated[str, Argument(metavar="URL", help="Where `ps-inspect backup` writes.")],
    all_models: _AllModels = False,
) -> None:
    """Refill from a backup whatever the shards have lost. It is safe to repeat."""
    client = invocation.connect_for_long()
    if not (models := models_at(url, invocation.patience) if all_models else [client.model]):
        raise NotFoundError(f"{url!r} holds no backups; check the URL")

    def recover_one(model: str) -> None:
        with residence.for_model(client, model) as one, metering() as meter:
            done = recovery.recover(one, url, meter, unattended=all_models)
        _report_recovery(invocation, done)

    _for_each(models, recover_one)


def _report_recovery(invocation: Invocation, done: recovery.Recovery) -> None:
    if done:
        counts = (done.snapshots, "snapshot"), (done.labels, "label"), (done.shards, "shard")
        snapshots, labels, shards = (output.counted(len(found), noun) for found, noun in counts)
        live = f" The live rows of {shards} are those of {done.live!r}." if done.live else ""
        rows = output.counted(done.rows, "row")
        text = f"Recovered {snapshots} and {labels} of model {done.model!r} in {rows}.{live}"
    else:
        text = f"The shards lack nothing of model {done.model!r} that the backup has."
    invocation.answer(asdict(done), text)
    for warning in done.warnings:
        output.warn(warning)
