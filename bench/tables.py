"""The benchmark's results as Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from nbnorm.cli.report import shape_text

Row = dict[str, Any]
PEERS = {
    "cuDNN, fastest mode": "cudnn",
    "cuDNN, graph API": "cudnn graph",
    "cuDNN as PyTorch calls it": "cudnn by torch",
    "PyTorch native": "torch native",
    "Inductor": "inductor",
}


def fastest(row: Row, prefix: str) -> float:
    """Forward plus backward, each at its best among the implementations whose names start so."""
    times = [pair for name, pair in row["times"].items() if name.startswith(prefix)]
    return sum(map(min, zip(*times, strict=True))) if times else math.nan


def summed(rows: Iterable[Row], prefix: str) -> float:
    return sum(row["count"] * fastest(row, prefix) for row in rows)


def against_the_best_peer(row: Row) -> float:
    peers = (fastest(row, prefix) for prefix in ("cudnn", "torch native"))
    return min(time for time in peers if not math.isnan(time)) / fastest(row, "nbnorm")


def resnet_groups(rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    resnet = (row for row in rows if row["suite"] == "resnet50")
    for label, group in groupby(
        resnet, lambda row: f"{row['dtype']} {row['layout']} {row['work']}"
    ):
        yield label.removesuffix(" plain"), list(group)


def resnet_table(rows: list[Row]) -> str:
    peers = {
        name: prefix for name, prefix in PEERS.items() if name != "Inductor" or _has(rows, prefix)
    }
    lines = [
        ["ResNet-50, ms", "Bandwidth bound", "nbnorm", *peers, "Share of bound", "vs fastest cuDNN"]
    ]
    for label, group in resnet_groups(rows):
        times = [summed(group, prefix) for prefix in ("bound", "nbnorm", *peers.values())]
        bound, ours, cudnn = times[:3]
        # A residual adds a memory pass each way, which the bound does not count.
        share = "-" if "add" in label else f"{bound / ours:.0%}"
        lines.append(
            [
                label,
                *(f"{time / 1e3:.2f}".replace("nan", "-") for time in times),
                share,
                f"{cudnn / ours:.2f}x".replace("nanx", "-"),
            ]
        )
    return markdown(lines)


def shapes_table(rows: list[Row]) -> str:
    """Each cell: our microseconds, and our speed-up over the better of cuDNN and PyTorch."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        if row["work"] == "plain" and row["dtype"] != "bfloat16":
            cell = f"{fastest(row, 'nbnorm'):.0f} us, {against_the_best_peer(row):.2f}x"
            cells.setdefault(shape_text(row["shape"]), {})[f"{row['dtype']} {row['layout']}"] = cell
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    lines = [
        [shape, *(line.get(column, "") for column in columns)] for shape, line in cells.items()
    ]
    return markdown([["Shape", *columns], *lines])


def _has(rows: list[Row], prefix: str) -> bool:
    return any(prefix in row["times"] for row in rows)


def markdown(lines: list[list[str]]) -> str:
    ruled = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(map(markdown_row, ruled))


def markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
