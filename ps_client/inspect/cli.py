"""The tree of subcommands."""

import typer

from ps_client.inspect import rows, status, tables
from ps_client.inspect.invocation import command, take_shared_options

app = typer.Typer(
    help="Look at, follow, snapshot and move the tables on a ps-server or a fleet of them.",
    callback=take_shared_options,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command("tables")(command(tables.list_tables))
# What looks like an unknown option, such as -5, is an id.
app.command("get", context_settings={"ignore_unknown_options": True})(command(rows.get))
app.command("scan")(command(rows.scan))
app.command("stats")(command(status.stats))
app.command("top")(command(status.top))
app.command("drop")(command(tables.drop))
