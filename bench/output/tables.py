"""The benchmark's results as Markdown tables."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from nbnorm.cli.check.report import shape_text

Row = dict[str, Any]
PEERS = {
    "cuDNN, fastest mode": "cudnn",
    "cuDNN, graph API": "cudnn graph",
    "cuDNN as PyTorch calls it": "cudnn by torch",
    "PyTorch native": "torch native",
    "Inductor": "inductor",
}
GROUP_PEERS = {"PyTorch": "torch eager", "Inductor": "inductor", "cuDNN": "cudnn"}


def batch_norm_rows(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row.get("groups")]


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
    for label, group in groupby(resnet, _setting):
        yield label, list(group)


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
    return _by_shape(cells)


def group_sums_table(rows: list[Row]) -> str:
    """Of one suite of group and instance norm. cuDNN has only the instance norms."""
    headings = ["Bandwidth bound", "nbnorm", "PyTorch", "Inductor", "Share of bound"]
    lines = [["Sum, ms", *headings, "Instance norms vs cuDNN", "Worst shape vs its best peer"]]
    for label, grouped in groupby(rows, _setting):
        group = list(grouped)
        times = [summed(group, name) for name in ("bound", "nbnorm", "torch eager", "inductor")]
        instances = [row for row in group if row["norm"] == "instance"]
        lead = summed(instances, "cudnn") / summed(instances, "nbnorm") if instances else math.nan
        worst = min((ratio for row in group for ratio, _ in _ratios(row)), default=math.nan)
        lines.append(
            [
                label,
                *(f"{time / 1e3:.2f}".replace("nan", "-") for time in times),
                f"{times[0] / times[1]:.0%}",
                *(f"{ratio:.2f}x".replace("nanx", "-") for ratio in (lead, worst)),
            ]
        )
    return markdown(lines)


def group_shapes_table(rows: list[Row]) -> str:
    """Each cell: our microseconds, our share of the bound, and our speed-up over the best peer."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        ours = fastest(row, "nbnorm")
        cell = f"{ours:.0f} us, {fastest(row, 'bound') / ours:.0%}"
        cell += "".join(f", {ratio:.2f}x {peer}" for ratio, peer in _ratios(row)[:1])
        norm = "instance" if row["norm"] == "instance" else f"G={row['groups']}"
        cells.setdefault(f"{shape_text(row['shape'])}, {norm}", {})[_setting(row)] = cell
    return _by_shape(cells)


def excuses(rows: list[Row]) -> list[str]:
    """Why peers went untimed."""
    counts = Counter(excuse for row in rows for excuse in row["untimed"].items())
    return [
        f"{name}, untimed in {n} of {len(rows)} rows: {why[:120]}"
        for (name, why), n in counts.items()
    ]


def _ratios(row: Row) -> list[tuple[float, str]]:
    """Our speed-up over each peer that was timed, the best peer first."""
    ours = fastest(row, "nbnorm")
    ratios = ((fastest(row, prefix) / ours, name) for name, prefix in GROUP_PEERS.items())
    return sorted(pair for pair in ratios if not math.isnan(pair[0]))


def _setting(row: Row) -> str:
    return f"{row['dtype']} {row['layout']} {row['work']}".removesuffix(" plain")


def _by_shape(cells: dict[str, dict[str, str]]) -> str:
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
