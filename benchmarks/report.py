"""Figures: taking them in turns, printing them, and drawing them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


def in_turns(repeats: int, **contenders: Callable[[], float]) -> dict[str, list[float]]:
    """Run each contender once, then each again, so that a noisy minute hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            samples[name].append(run())
    return samples


@dataclass(frozen=True)
class Figure:
    what: str
    unit: str
    ours: list[float]
    against: str
    theirs: list[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.theirs)

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or self.ratio)

    def line(self) -> str:
        target = f"≥ {self.at_least}" if self.at_least else f"≤ {self.at_most}"
        verdict = f"{target}, {'met' if self.met else '**missed**'}"
        cells = [
            f"{self.what}, {self.unit}",
            _spread(self.ours),
            f"{self.against}: {_spread(self.theirs)}",
            f"{self.ratio:.2f}",
            verdict if self.at_least or self.at_most else "",
        ]
        return f"| {' | '.join(cells)} |"


HEADER = (
    "| What | Ours: median (range) | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |"
)


def _spread(samples: list[float]) -> str:
    median = statistics.median(samples)
    digits = 0 if median >= 100 else 1 if median >= 10 else 2
    spread = f" ({min(samples):,.{digits}f} to {max(samples):,.{digits}f})"
    return f"{median:,.{digits}f}{spread if len(samples) > 1 else ''}"


def draw_chart(figures: list[Figure], path: Path) -> None:
    """One bar a target: how far the figure is on the good side of it."""
    import matplotlib.pyplot as plt

    shown = [figure for figure in reversed(figures) if figure.at_least or figure.at_most]
    margins = [f.ratio / f.at_least if f.at_least else (f.at_most or 0) / f.ratio for f in shown]
    plt.rcParams["svg.fonttype"] = "none"
    _, axes = plt.subplots(figsize=(10, 0.3 * len(shown) + 1), layout="constrained")
    labels = [f"{figure.what} / {figure.against}" for figure in shown]
    colours = ["#2a7ab0" if figure.met else "#d1782a" for figure in shown]
    bars = axes.barh(labels, margins, color=colours)
    axes.bar_label(bars, [f"{f.ratio:.2f}x{'' if f.met else ', missed'}" for f in shown], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(0, max(margins) * 1.2)
    axes.set_xlabel("Margin: 1 is the target, more is better")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
