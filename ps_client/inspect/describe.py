"""`describe`: histograms of a table's row norms and ages, from one scan in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from typer import Option

from ps_client import Client, RowBatch, TableInfo
from ps_client.inspect import output
from ps_client.inspect.invocation import Invocation, Label, Snapshot
from ps_client.inspect.meter import metering
from ps_client.inspect.rows import TableName
from ps_core.arrays import Array

_SHOWN_BINS = 12
_BAR_WIDTH = 40
_POWERS_OF_TWO = 1 << np.arange(63)
_NORM_BINS_PER_DOUBLING = 256


@dataclass
class _Distribution:
    """Counts by bin, and the exact extremes and mean."""

    bins: Counter[int] = field(default_factory=Counter)
    low: float = math.inf
    high: float = -math.inf
    total: float = 0.0
    count: int = 0

    def add(self, values: Array, bins: Array) -> None:
        found, counts = np.unique(bins, return_counts=True)
        self.bins.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        if len(values):
            self.low = min(self.low, values.min().item())
            self.high = max(self.high, values.max().item())
            self.total += float(values.sum(dtype=float))
            self.count += len(values)

    def merged(self) -> Iterator[tuple[int, int, int]]:
        """Runs of bins, few enough to show: the first of each, the one after it, and its count."""
        if self.bins:
            first, stop = min(self.bins), max(self.bins) + 1
            width = -(-(stop - first) // _SHOWN_BINS)
            for start in range(first, stop, width):
                end = min(start + width, stop)
                yield start, end, sum(self.bins[each] for each in range(start, end))

    def summary(self, histogram: list[tuple[float, float, int]]) -> dict[str, Any]:
        extremes = (self.low, self.total / self.count, self.high) if self.count else [None] * 3
        return {
            **dict(zip(("min", "mean", "max"), extremes, strict=True)),
            "histogram": [{"from": low, "to": high, "rows": n} for low, high, n in histogram],
        }


class _Survey:
    def __init__(self, step: int) -> None:
        self.step = step
        self.rows = self.zero = self.non_finite = 0
        self._norms, self._ages = _Distribution(), _Distribution()

    def add(self, batch: RowBatch) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            norms = np.linalg.norm(batch.rows.astype(float), axis=1)
        norms = norms[np.isfinite(norms)]
        positive = norms[norms > 0]
        self._norms.add(norms, np.floor(np.log2(positive) * _NORM_BINS_PER_DOUBLING).astype(int))
        ages = np.maximum(self.step - batch.steps, 0)  # rows may be ahead of the slowest rank
        self._ages.add(ages, np.searchsorted(_POWERS_OF_TWO, ages, side="right"))
        self.rows += len(batch)
        self.zero += len(norms) - len(positive)
        self.non_finite += len(batch) - len(norms)

    def norms(self) -> dict[str, Any]:
        def edge(bin_: int) -> float:
            return float(2 ** (bin_ / _NORM_BINS_PER_DOUBLING))

        bins = [(edge(start), edge(end), count) for start, end, count in self._norms.merged()]
        return self._norms.summary([(0.0, 0.0, self.zero)] * bool(self.zero) + bins)

    def ages(self) -> dict[str, Any]:
        """Bin b holds the ages of b bits."""
        runs = self._ages.merged()
        return self._ages.summary([(1 << a >> 1, (1 << b >> 1) - 1, n) for a, b, n in runs])


def describe(
    invocation: Invocation,
    table: TableName,
    limit: Annotated[int, Option(min=0, help="Read only the lowest so many ids; 0 for all.")] = 0,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """Show histograms of the rows' norms, and of their ages in steps."""
    client = invocation.connect_for_long()
    snapshot = client._snapshot_name(snapshot, label)
    info = client.table(table, snapshot=snapshot)
    survey = _Survey(_current_step(client, info, snapshot))
    with metering() as meter:
        advance = meter("Reading rows", min(filter(None, (limit, info.num_rows)), default=0))
        for batch in client.scan(info.name, snapshot=snapshot):
            survey.add(batch.take(slice(limit - survey.rows)) if limit else batch)
            advance(len(batch))
            if survey.rows == limit:
                break
    norms, ages = survey.norms(), survey.ages()
    if invocation.json:
        counts = {"rows": survey.rows, "zero": survey.zero, "non_finite": survey.non_finite}
        about = {"table": info.name, "step": survey.step, "loading": info.loading}
        output.show_json({**about, **counts, "norm": norms, "age": ages})
        return
    output.say(
        f"{info.name}: {output.counted(survey.rows, 'row')} of {info.dim} x {info.dtype}; "
        f"{survey.zero:,} all zero, {survey.non_finite:,} not finite{'; loading' * info.loading}"
    )
    _show_histogram("L2 norm", norms)
    _show_histogram(f"Age in steps at step {survey.step}", ages)


def _current_step(client: Client, table: TableInfo, snapshot: str | None) -> int:
    """What the run has delivered or, if it has not said, the step of the newest row."""
    if table.progress.step is not None:
        return table.progress.step
    batches = client.scan(table.name, columns=(0, 1), snapshot=snapshot)
    return max((int(batch.steps.max()) for batch in batches), default=0)


def _show_histogram(title: str, summary: dict[str, Any]) -> None:
    if not (bins := summary["histogram"]):
        return

    def number(value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"

    most = max(each["rows"] for each in bins)
    block = "#" if output.console().options.ascii_only else "█"
    rows = [
        [*map(number, each.values()), block * math.ceil(_BAR_WIDTH * each["rows"] / most)]
        for each in bins
    ]
    output.say()
    output.say(
        f"{title}: " + ", ".join(f"{k} {number(summary[k])}" for k in ("min", "mean", "max"))
    )
    output.show(output.grid([">from", ">to", ">rows", ""], rows))
