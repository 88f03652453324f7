"""The tree of subcommands."""

from functools import partial

import typer

from ps_core.version import VersionOption
from ps_tools.cli import (
    backups,
    describe,
    history,
    labels,
    mobility,
    models,
    ranking,
    report,
    rows,
    secrets,
    snapshots,
    status,
    tables,
    tail,
    transfer,
)
from ps_tools.cli.invocation import Invocation, command, take_shared_options


def _root(invocation: Invocation, version: VersionOption = False) -> None:
    """Typer acts on `--version` while it parses, so nothing is left to do here."""


app = typer.Typer(
    help="Look at, follow, snapshot and move the tables on a ps-server or a fleet of them.",
    callback=command(_root),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
snapshot_app = typer.Typer(
    help="Create, list and delete snapshots.", callback=take_shared_options, no_args_is_help=True
)

_look = partial(app.command, rich_help_panel="Look")
_look("models")(command(models.list_models))
_look("tables")(command(tables.list_tables))
# What looks like an unknown option, such as -5, is an id.
_look_at_id = partial(_look, context_settings={"ignore_unknown_options": True})
_look_at_id("get")(command(rows.get))
_look("scan")(command(rows.scan))
_look("describe")(command(describe.describe))
_look("rank")(command(ranking.rank))
_look_at_id("neighbors")(command(ranking.neighbors))
_look_at_id("history")(command(history.history))
_look("stats")(command(status.stats))
_look("top")(command(status.top))
_look("tail")(command(tail.tail))

_move = partial(app.command, rich_help_panel="Move")
_move("export")(command(transfer.export))
_move("import")(command(transfer.import_))
_move("copy")(command(transfer.copy))
_move("mirror")(command(mobility.mirror))
_move("move")(command(mobility.move))
_move("drop")(command(tables.drop))
_move("retire")(command(models.retire))

_release = partial(app.command, rich_help_panel="Release")
_release("promote")(command(labels.promote))
_release("tag")(command(snapshots.tag))
_release("report")(command(report.report))
_release("labels")(command(labels.list_labels))
_release("unlabel")(command(labels.unlabel))

_keep = partial(app.command, rich_help_panel="Go back")
_keep("diff")(command(snapshots.diff))
_keep("rollback")(command(snapshots.rollback))
_keep("accept-loss")(command(models.accept_loss))
_keep("recover")(command(mobility.recover))
_keep("backup")(command(backups.backup))
_keep("backups")(command(backups.list_backups))
app.add_typer(snapshot_app, name="snapshot", rich_help_panel="Go back")
snapshot_app.command("create")(command(snapshots.create))
snapshot_app.command("list")(command(snapshots.list_snapshots))
snapshot_app.command("delete")(command(snapshots.delete))

secrets_app = typer.Typer(
    help="Make and renew a fleet's certificates and tokens.",
    callback=take_shared_options,
    no_args_is_help=True,
)
app.add_typer(secrets_app, name="secrets", rich_help_panel="Operate")
secrets_app.command("create")(command(secrets.create))
secrets_app.command("renew")(command(secrets.renew))
secrets_app.command("rotate")(command(secrets.rotate))
