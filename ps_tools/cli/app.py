"""The tree of subcommands."""

from functools import partial

import typer

from ps_core.version import VersionOption
from ps_tools.cli import (
    backups,
    describe,
    diff,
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
from ps_tools.cli.invocation import Invocation, command


def _root(invocation: Invocation, version: VersionOption = False) -> None:
    """Typer acts on `--version` while it parses, so nothing is left to do here."""


app = typer.Typer(
    help="Look at, follow, snapshot and move the tables on a ps-server or a fleet of them.",
    callback=command(_root),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _group(name: str, about: str, panel: str) -> typer.Typer:
    """A command that has subcommands. The shared options may stand before those."""
    group = typer.Typer(help=about, callback=command(lambda _: None), no_args_is_help=True)
    app.add_typer(group, name=name, rich_help_panel=panel)
    return group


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
_keep("diff")(command(diff.diff))
_keep("rollback")(command(snapshots.rollback))
_keep("accept-loss")(command(models.accept_loss))
_keep("recover")(command(mobility.recover))
_keep("backup")(command(backups.backup))
_keep("backups")(command(backups.list_backups))

_snapshot = _group("snapshot", "Create, list and delete snapshots.", "Go back").command
_snapshot("create")(command(snapshots.create))
_snapshot("list")(command(snapshots.list_snapshots))
_snapshot("delete")(command(snapshots.delete))

_secrets = _group("secrets", "Make and renew a fleet's certificates and tokens.", "Operate").command
_secrets("create")(command(secrets.create))
_secrets("renew")(command(secrets.renew))
_secrets("rotate")(command(secrets.rotate))
