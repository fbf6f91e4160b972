"""Draws the benchmark's plots: `python -m bench.output.plots results.json folder`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nbnorm.cli.check.report import shape_text

from .tables import Row, batch_norm_rows, fastest, resnet_groups, summed

COLOURS = {
    "nbnorm": "#1b7837",
    "cudnn": "#762a83",
    "torch native": "#e08214",
    "inductor": "#2166ac",
}
LABELS = {"cudnn": "cuDNN, fastest mode", "torch native": "PyTorch native", "inductor": "Inductor"}


def draw(results: dict[str, Any], folder: Path) -> None:
    card = results["devices"][-1].split(": ")[-1].split(",")[0]
    rows = batch_norm_rows(results["rows"])
    for name, plot in (("resnet50", share_of_the_bound), ("shapes", time_per_shape)):
        figure = plot(rows, card)
        figure.legend(
            *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5
        )
        figure.savefig(folder / f"{name}.png", dpi=100)


def share_of_the_bound(rows: list[Row], card: str) -> Figure:
    groups = {label: group for label, group in resnet_groups(rows) if "add" not in label}
    figure = Figure((8, 1.2 + 0.36 * len(groups)), layout="constrained")
    axes, names = figure.subplots(), _implementations(rows)
    for index, name in enumerate(names):
        shares = [100 * summed(group, "bound") / summed(group, name) for group in groups.values()]
        places = [
            place + (index - (len(names) - 1) / 2) * 0.8 / len(names)
            for place in range(len(groups))
        ]
        bars = axes.barh(
            places, shares, 0.8 / len(names), color=COLOURS[name], label=LABELS.get(name, name)
        )
        axes.bar_label(bars, fmt="%.0f", fontsize=6.5, padding=2)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(
        xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5), xlabel="% of the bandwidth bound's speed"
    )
    axes.set_title(f"ResNet-50's 53 batch norm layers, {card}")
    return figure


def time_per_shape(rows: list[Row], card: str) -> Figure:
    plain = [row for row in rows if row["work"] == "plain" and row["dtype"] != "bfloat16"]
    panels = list(dict.fromkeys((row["dtype"], row["layout"]) for row in plain))
    shapes = list(dict.fromkeys(shape_text(row["shape"]) for row in plain))
    figure = Figure((12, 1.5 + 0.22 * len(shapes)), layout="constrained")
    figure.suptitle(f"Training forward plus backward, {card}")
    for axes, panel in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True
    ):
        own = [row for row in plain if (row["dtype"], row["layout"]) == panel]
        places = [shapes.index(shape_text(row["shape"])) for row in own]
        axes.plot([fastest(row, "bound") for row in own], places, "k|", label="bandwidth bound")
        for name in reversed(_implementations(rows)):
            times = [fastest(row, name) for row in own]
            axes.plot(
                times, places, "o", markersize=4, color=COLOURS[name], label=LABELS.get(name, name)
            )
        axes.set(xscale="log", xlabel="microseconds", title=" ".join(panel), ylim=(len(shapes), -1))
        axes.set_yticks(range(len(shapes)), shapes, fontsize=8)
        axes.grid(alpha=0.25)
    return figure


def _implementations(rows: list[Row]) -> list[str]:
    timed = {name for row in rows for name in row["times"]}
    return [prefix for prefix in COLOURS if any(name.startswith(prefix) for name in timed)]


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
