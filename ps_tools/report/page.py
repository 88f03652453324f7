"""Fills in page.html. The template escapes all text; only numbers are worked out here."""

import base64
import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ps_core.arrays import Array
from ps_tools.analysis.projection import Projection
from ps_tools.analysis.review import Histogram, TableReview
from ps_tools.cli import output

_CHART_WIDTH, _CHART_HEIGHT = 340, 80
_LOWEST_BAR = 2
"""So that one odd row shows beside a million."""
_TICKS = 4
_PICTURE_SIZE = 280
_PICTURE_MARGIN = 8
_ROOM_FOR_OUTLIERS = 1.15
_SUSPECT_GROWTH = 10
"""Of a table's highest norm."""


@dataclass(frozen=True)
class _Bar:
    x: float
    width: float
    height: float
    low: float
    high: float
    rows: int


def write_page(path: Path, tables: Sequence[TableReview], *, compared: bool, **about: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=output.number, counted=output.counted, utc=output.utc, share=_share
    )
    environment.globals.update(
        bars=_bars, ticks=_ticks, place=_place, path=_path, concerns_of=_concerns
    )
    script = files(__package__).joinpath("filter.js").read_text("utf-8")
    page = environment.get_template("page.html").stream(
        tables=tables,
        compared=compared,
        concerns=[
            (number, table.table.name, concern)
            for number, table in enumerate(tables, 1)
            for concern in _concerns(table, compared)
        ],
        now=time.time(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chart={"width": _CHART_WIDTH, "height": _CHART_HEIGHT},
        picture_size=_PICTURE_SIZE,
        **about,
    )
    page.dump(str(path), "utf-8")


def _concerns(table: TableReview, compared: bool) -> list[str]:
    """What somebody should know before promoting, each to follow the table's name."""
    found, status = [], table.difference.status
    now, before = table.norm, table.norm_before
    if table.spoiled or (now.non_finite and not compared):
        found.append(f"has NaN or infinity in {output.counted(now.non_finite, 'row')}")
    # Dense tensors often start near zero, and buffers count.
    grown = now.max and before.max and now.max >= _SUSPECT_GROWTH * before.max
    if grown and table.table.kind == "embedding":
        row = next((each for each in table.longest if each["norm"] == now.max), None)
        which = f" (id {row['id']})" if row else ""
        highest, was = output.number(now.max), output.number(before.max)
        found.append(f"has a row of norm {highest}{which}, where the highest norm was {was}")
    if status == "removed":
        found.append("is gone")
    elif status == "replaced":
        found.append("has rows of another width or type than before")
    elif 2 * table.difference.removed.count > table.rows + table.difference.removed.count:
        found.append("has lost most of its rows")
    if table.table.loading:
        found.append("is still loading, so rows may be missing")
    return found


def _share(ratio: float) -> str:
    if ratio >= 10:
        return f"{ratio:.3g}x" if ratio < 1000 or ratio >= 1e6 else f"{ratio:,.0f}x"
    if 0 < ratio < 0.0001:
        return "<0.01%"
    return f"{ratio:.0%}" if ratio >= 0.1 or not ratio else f"{100 * ratio:.2g}%"


def _bars(histogram: Histogram, *beside: Histogram) -> list[_Bar]:
    """For bins that have rows, on a scale that those `beside` share."""
    most = max(rows for each in (histogram, *beside) for _, _, rows in each.bins)
    width = _CHART_WIDTH / len(histogram.bins)
    return [
        _Bar(
            round(index * width, 1),
            round(width - 1, 1),
            round(max(_CHART_HEIGHT * rows / most, _LOWEST_BAR), 1),
            low,
            high,
            rows,
        )
        for index, (low, high, rows) in enumerate(histogram.bins)
        if rows
    ]


def _ticks(histogram: Histogram) -> list[tuple[float, str]]:
    """Some edges of bins, with their places."""
    edges = [low for low, _, _ in histogram.bins] + [histogram.bins[-1][1]]
    chosen = sorted({round(tick * (len(edges) - 1) / _TICKS) for tick in range(_TICKS + 1)})
    digits = 3 if math.log10(edges[-1] / edges[0]) > 0.05 else 4
    return [
        (round(_CHART_WIDTH * index / (len(edges) - 1), 1), f"{edges[index]:.{digits}g}")
        for index in chosen
    ]


def _place(points: Array, projection: Projection) -> list[list[int]]:
    """In pixels. A point that is far out keeps its direction, and lies on the frame."""
    reach = _ROOM_FOR_OUTLIERS * projection.reach
    inside = points / np.maximum(np.abs(points).max(axis=1, keepdims=True), reach)
    pixels: list[list[int]] = (
        np.rint(_PICTURE_SIZE / 2 + inside * (_PICTURE_SIZE / 2 - _PICTURE_MARGIN))
        .astype(int)
        .tolist()
    )
    return pixels


def _path(pixels: list[list[int]]) -> str:
    """Dots as one SVG path, which is far shorter than as many circles."""
    return "".join(f"M{x} {y}h0" for x, y in pixels)
