"""Everything that ps-inspect prints goes through here, so that no text is ever taken for markup."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ps_core.schema import Progress

_UNBOUNDED_WIDTH = 1 << 20


def printable(value: object) -> str:
    """One line, with control characters spelled out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def console(*, stderr: bool = False) -> Console:
    """In a pipe or a file, lines are never folded, so that names can be searched for."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNBOUNDED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def grid(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with ">" marks a right-aligned column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading.startswith(">")
        table.add_column(
            Text(printable(heading.removeprefix(">"))),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    return table


def _cell(value: object) -> object:
    """A list is joined by commas, and None or an empty list shows as a dash."""
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "-"
    return number(value) if value is None or isinstance(value, float) else value


def heading(field: str) -> str:
    """The heading for a row's field. Every field but the text key is a number."""
    return field if field == "key" else f">{field}"


def show(renderable: RenderableType) -> None:
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(renderable)
    for line in captured.get().splitlines():
        _write(line.rstrip())


def say(*parts: RenderableType) -> None:
    """Print lines and grids, in order."""
    for part in parts:
        if isinstance(part, str):
            _write(printable(part))
        else:
            show(part)


def warn(line: str) -> None:
    print(f"ps-inspect: {printable(line)}", file=sys.stderr, flush=True)


def _write(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=str))


def show_json(value: Any) -> None:
    print(to_json(value))


def show_json_array(items: Iterable[Any]) -> None:
    """An item a line, as they come. If they fail, the array stays open and so cannot be parsed."""
    before = "["
    for item in items:
        sys.stdout.write(before + to_json(item))
        before = ",\n "
    print("[]" if before == "[" else "]")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def pairs(values: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def utc(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")


def step_phrase(progress: Progress) -> str:
    """Whether a state is at one step, to follow "is"."""
    if progress.settled:
        return f"at one step ({progress.step})"
    if progress.step is None:
        return "not at one step (not every rank has delivered one)"
    return f"not at one step (it has all of step {progress.step}, and some rows may be newer)"
