"""Run the compared systems (contenders) in alternating rounds and take medians: a machine's speed drifts."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from rich.console import Console
from rich.table import Table

Figures = dict[str, float]
Readings = dict[str, dict[str, list[float]]]  # one value for each round, by contender and figure


def alternate(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    readings: Readings = {name: defaultdict(list) for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            for figure, value in measure().items():
                readings[name][figure].append(value)
    return medians(readings)


def medians(readings: Readings) -> dict[str, Figures]:
    return {
        name: {figure: statistics.median(values) for figure, values in figures.items()}
        for name, figures in readings.items()
    }


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def show(title: str, results: Mapping[str, Figures], transposed: bool = False) -> None:
    names = dict.fromkeys(figure for figures in results.values() for figure in figures)
    cells = [["", *results]]
    cells += [[name, *(_rounded(figures.get(name)) for figures in results.values())] for name in names]
    header, *rows = zip(*cells, strict=True) if transposed else cells
    table = Table(*header, title=title, title_justify="left")
    for row in rows:
        table.add_row(*row)
    Console(width=140).print(table)


def _rounded(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
