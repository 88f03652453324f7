"""Fills in page.html. The template escapes all text; only numbers are worked out here."""

import base64
import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ps_core.arrays import Array
from ps_tools.analysis.concerns import Concern
from ps_tools.analysis.projection import Projection
from ps_tools.analysis.review import Histogram, TableReview
from ps_tools.cli import output

_CHART_WIDTH, _CHART_HEIGHT = 296, 80
_AXIS_WIDTH = 44
_LOWEST_BAR = 2
"""So that one odd row shows beside a million."""
_TICKS = 3
_PICTURE_SIZE = 280
_PICTURE_MARGIN = 8
_ROOM_FOR_OUTLIERS = 1.15


def write_page(
    path: Path, tables: Sequence[TableReview], warnings: Sequence[Concern], **about: Any
) -> None:
    """`warnings` are about the report as a whole. Each table has its own."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=output.number,
        printable=output.printable,
        counted=output.counted,
        utc=output.utc,
        share=_share,
    )
    environment.globals.update(
        bars=_bars, ticks=_ticks, place=_place, path=_path, count_ticks=_count_ticks
    )
    script = files(__package__).joinpath("filter.js").read_text("utf-8")
    page = environment.get_template("page.html").stream(
        tables=tables,
        warnings=[
            *((None, None, concern) for concern in warnings),
            *(
                (number, each.table.name, concern)
                for number, each in enumerate(tables, 1)
                for concern in each.concerns
            ),
        ],
        now=time.time(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chart={"width": _CHART_WIDTH, "height": _CHART_HEIGHT, "axis": _AXIS_WIDTH},
        picture_size=_PICTURE_SIZE,
        **about,
    )
    page.dump(str(path), "utf-8")


def _share(ratio: float) -> str:
    if ratio >= 10:
        return f"{ratio:.3g}x" if ratio < 1000 or ratio >= 1e6 else f"{ratio:,.0f}x"
    if 0 < ratio < 0.0001:
        return "<0.01%"
    return f"{ratio:.0%}" if ratio >= 0.1 or not ratio else f"{100 * ratio:.2g}%"


def _bars(histogram: Histogram, *beside: Histogram) -> Iterator[dict[str, float]]:
    """A bar for each bin that has rows, on a scale shared with the histograms `beside`."""
    most, width = _top(histogram, *beside), _CHART_WIDTH / len(histogram.bins)
    for index, (low, high, rows) in enumerate(histogram.bins):
        if rows:
            height = round(max(_CHART_HEIGHT * rows / most, _LOWEST_BAR), 1)
            box = {"x": round(index * width, 1), "width": round(width - 1, 1), "height": height}
            yield {**box, "low": low, "high": high, "rows": rows}


def _top(*histograms: Histogram) -> int:
    """A round and even count that no bar exceeds."""
    most = max(rows for each in histograms for _, _, rows in each.bins)
    power: int = 10 ** (len(str(most)) - 1)
    return next(top for top in range(2 * power, 11 * power, 2 * power) if top >= most)


def _count_ticks(*histograms: Histogram) -> list[tuple[float, str]]:
    """Heights from the top of the chart, with their counts."""
    top = _top(*histograms)
    return [(_CHART_HEIGHT * (1 - half / 2), _short(top * half // 2)) for half in range(3)]


def _short(count: int) -> str:
    thousands = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**thousands:g}{('', 'k', 'M', 'G')[thousands]}"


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
    """The points in pixels. An outlier keeps its direction, and is drawn on the frame."""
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
