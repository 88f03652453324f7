"""`stats` and `top`: what the shards say of themselves, once or again and again."""

import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text
from typer import Option

from ps_client import Client
from ps_client.stats import ShardStats, sample_stats
from ps_core.schema import Progress
from ps_core.units import format_size
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation

_COUNTS = ("rows_written", "rows_read", "rows_deleted", "rows_refused")
_Entry = dict[str, Any]


def stats(invocation: Invocation) -> None:
    """Show shards, tables, writers and followers. --json has every counter."""
    client = invocation.connect()
    shards = client.stats()
    invocation.answer(iter(shards), _render(client.model, shards, _tables(shards), rates=False))


def top(
    invocation: Invocation,
    interval: Annotated[float, Option(min=0.05, max=3600, help="Seconds between views.")] = 1,
    count: Annotated[int, Option(min=0, help="Stop after so many views; 0 for never.")] = 0,
) -> None:
    """Watch tables, writers and followers, busiest tables first. Ctrl-C ends it."""
    client = invocation.connect()
    client.placement()  # a wrong address fails now; a shard that goes later is shown as away
    views = itertools.islice(_views(client, interval), count or None)
    if invocation.json or not output.console().is_terminal:
        for shards, tables in views:
            data = {"time": time.time(), "tables": tables, "shards": shards}
            invocation.answer(data, _render(client.model, shards, tables, rates=True), "")
            sys.stdout.flush()
        return
    with Live(console=output.console(), auto_refresh=False, screen=not count) as live:
        for shards, tables in views:
            live.update(_render(client.model, shards, tables, rates=True), refresh=True)


def _views(client: Client, interval: float) -> Iterator[tuple[list[ShardStats], list[_Entry]]]:
    before, then = sample_stats(client), time.monotonic()
    time.sleep(min(interval, 0.5))
    while True:
        shards, now = sample_stats(client), time.monotonic()
        tables = _tables(shards)
        _add_rates(tables, before, shards, now - then)
        tables.sort(key=lambda table: -table["rows_written_per_second"])
        yield shards, tables
        before, then = shards, now
        time.sleep(interval)


def _tables(shards: list[ShardStats]) -> list[_Entry]:
    """Each table once, with the sums of its shards. One that is away leaves the step unknown."""
    parts: dict[str, list[_Entry]] = defaultdict(list)
    for shard in shards:
        for table in shard["tables"]:
            parts[table["name"]].append(table)
    tables = []
    for name, found in sorted(parts.items()):
        known = [Progress(p["run"], p["epoch"], p["step"], p["settled"]) for p in found]
        progress = Progress.of_shards([*known, *[Progress()] * (len(shards) - len(found))])
        tables.append(
            {
                "name": name,
                "step": progress.step,
                "loading": any(part["loading"] for part in found),
                "leftover": all(part["leftover"] for part in found),
                **{count: sum(part[count] for part in found) for count in _COUNTS},
            }
        )
    return tables


def _add_rates(
    tables: list[_Entry], before: list[ShardStats], after: list[ShardStats], seconds: float
) -> None:
    """Take differences shard by shard, so that a shard that restarts causes no spike."""
    gained: dict[tuple[str, str], int] = defaultdict(int)
    for old, new in zip(before, after, strict=True):
        earlier = {table["name"]: table for table in old["tables"]}
        for table in () if "error" in old else new["tables"]:
            for count in _COUNTS:
                gain = table[count] - earlier.get(table["name"], {}).get(count, 0)
                gained[table["name"], count] += gain if gain >= 0 else table[count]
    for table in tables:
        table.update({f"{c}_per_second": gained[table["name"], c] / seconds for c in _COUNTS})


def _render(
    model: str, shards: list[ShardStats], tables: list[_Entry], *, rates: bool
) -> RenderableType:
    suffix, unit = ("_per_second", "/s") if rates else ("", "")
    table_rows = [
        [
            table["name"],
            "left over" if table["leftover"] else "loading" if table["loading"] else table["step"],
            *(f"{table[count + suffix]:,.0f}" for count in _COUNTS),
        ]
        for table in tables
    ]
    # Tables come last, since a long list of them may run off the screen.
    sections = [
        (
            [">shard", "address", ">on disk", ">free", ">log", ">hot", ">hits", ">errors"],
            [_shard_cells(shard) for shard in shards],
        ),
        (["run", ">rank", ">step", ">idle", ">shards"], list(_writer_rows(shards))),
        (
            ["follower", "peer", ">shard", "encoding", ">sent", ">lag", "snapshot"],
            [_follower_cells(f, shard["shard"]) for shard in shards for f in shard["followers"]],
        ),
        (["table", ">step", *(f">{c.removeprefix('rows_')}{unit}" for c in _COUNTS)], table_rows),
    ]
    lines = [f"Model {model!r}: {output.counted(len(tables), 'table')}"]
    lines += [shard["error"] for shard in shards if "error" in shard]
    parts: list[RenderableType] = [Text(output.printable(line)) for line in lines]
    for headings, rows in sections:
        parts += [Text(), output.grid(headings, rows)] if rows else []
    return Group(*parts)


def _shard_cells(shard: ShardStats) -> list[object]:
    if "error" in shard:
        return [shard["shard"], shard["address"], "away"]
    counters, gauges = shard["counters"], shard["gauges"]
    sizes = ("rocksdb_bytes", "disk_free_bytes", "log_bytes", "hot_bytes")
    lookups = counters["cache_hits"] + counters["cache_misses"]
    return [
        shard["shard"],
        shard["address"],
        *(format_size(gauges[name]) for name in sizes),
        f"{counters['cache_hits'] / lookups:.0%}" if lookups else None,
        f"{counters['errors']:,.0f}",
    ]


def _writer_rows(shards: list[ShardStats]) -> Iterator[list[object]]:
    """A writer's step is the lowest that any shard has from it."""
    parts: dict[tuple[str, int, str], list[_Entry]] = defaultdict(list)
    for shard in shards:
        for writer in shard["writers"]:
            parts[writer["run"], writer["rank"], writer["writer"]].append(writer)
    for (run, rank, _), found in sorted(parts.items()):
        steps = [part["step"] for part in found]
        idle = max(part["idle_seconds"] for part in found)
        step = None if None in steps else min(steps)
        yield [run, rank, step, f"{idle:.1f} s", f"{len(found)}/{len(shards)}"]


def _follower_cells(follower: _Entry, shard: int) -> list[object]:
    return [
        follower["name"] or None,
        follower["peer"],
        shard,
        follower["encoding"],
        format_size(follower["bytes_sent"]),
        "copying" if follower["copying"] else f"{follower['lag_seconds']:.1f} s",
        follower["snapshot"] or None,
    ]
