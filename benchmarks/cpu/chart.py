"""The serving figures as a picture: a panel for each workload, a bar for each contender."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.rounds import Figures
from benchmarks.workloads import WORKLOADS


def draw(results: Mapping[str, Figures], path: Path) -> None:
    panels = [figure for figure in results["sameseed"] if figure.partition(",")[0] in WORKLOADS]
    rows = -(-len(panels) // 3)
    canvas = Figure(figsize=(10, rows * (0.7 + 0.35 * len(results))), layout="constrained")
    colours = ["#1f6feb" if name == "sameseed" else "#a8b1bb" for name in results]
    for index, figure in enumerate(panels):
        axes = canvas.add_subplot(rows, 3, index + 1)
        bars = axes.barh(list(results), [figures[figure] for figures in results.values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(f"{figure} ({'lower' if figure.endswith('ms') else 'higher'} is better)", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.tick_params(left=False, labelleft=index % 3 == 0, bottom=False, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, dpi=110)
