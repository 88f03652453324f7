"""`python -m benchmarks [NAME...]`: runs benchmarks and prints a Markdown table."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.report import HEADER, draw_chart
from benchmarks.suite import BENCHMARKS, PARTS, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*BENCHMARKS, *PARTS]
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the figures into this .svg or .png file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    print(HEADER, flush=True)
    figures = []
    for name in arguments.names or BENCHMARKS:
        # A process each, so that none inherits another's threads or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for figure in pool.submit(run, name, arguments.repeats).result():
                print(figure.line(), flush=True)
                figures.append(figure)
    if arguments.chart:
        draw_chart(figures, arguments.chart)


if __name__ == "__main__":
    main()
