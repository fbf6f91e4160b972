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

# The README's picture: these settings, each with these bars, all named in words.
SETTINGS = {
    "float32 NCHW": "float32, channels-first",
    "float16 NCHW": "float16, channels-first",
    "float16 NHWC": "float16, channels-last",
    "float16 NHWC relu": "float16, channels-last, with ReLU",
}
BARS = {
    "cudnn by torch": "cuDNN as PyTorch calls it",
    "cudnn": "cuDNN at its fastest",
    "nbnorm": "nbnorm",
    "bound": "the limit of memory bandwidth",
}


def draw(results: dict[str, Any], folder: Path) -> None:
    card = results["devices"][-1].split(": ")[-1].split(",")[0]
    rows = batch_norm_rows(results["rows"])
    milliseconds = {
        setting: {name: summed(group, name) / 1e3 for name in BARS}
        for setting, group in resnet_groups(rows)
        if setting in SETTINGS
    }
    if milliseconds:
        time_of_resnet50(milliseconds, card).savefig(folder / "resnet50.png", dpi=100)
    time_per_shape(rows, card).savefig(folder / "shapes.png", dpi=100)


def time_of_resnet50(milliseconds: dict[str, dict[str, float]], card: str) -> Figure:
    figure = Figure((8, 0.5 + 1.2 * len(milliseconds)), layout="constrained")
    figure.suptitle(f"ResNet-50's 53 batch norm layers, forward and backward, {card}")
    panels = figure.subplots(len(milliseconds), sharex=True, squeeze=False)[:, 0]
    for axes, (setting, times) in zip(panels, milliseconds.items(), strict=True):
        colours = [COLOURS.get(name.split()[0], "#bbbbbb") for name in times]
        bars = axes.barh([BARS[name] for name in times], list(times.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f ms", padding=3)
        axes.set_title(SETTINGS[setting], loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.1, frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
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
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def _implementations(rows: list[Row]) -> list[str]:
    timed = {name for row in rows for name in row["times"]}
    return [prefix for prefix in COLOURS if any(name.startswith(prefix) for name in timed)]


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
