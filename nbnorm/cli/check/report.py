"""What `nbnorm check` found, as text or as JSON."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from ...backends import BY_NAME
from .grading import Grade

USERS_BACKEND = "yours"
BY_THE_CLOCK = "Your functions are timed by the clock, Python included."
STYLES = {"wrong": "bold red", "inexact": "yellow", "refused": "dim"}
HEADINGS = ("shape", "layout", "on", "y error", "dx error", "of tolerance", "time, us", "vs cuDNN")
LEGEND = (
    "error: the largest difference from float64. of tolerance: the worst error of any output, "
    "gradient or statistic, as a share of what nbnorm allows itself. time: forward plus backward. "
    "cudnn: its fastest mode for each direction. "
    "plain, steps: Darknet's ten kernels in a row, plain and tuned."
)


@dataclass
class Row:
    shape: tuple[int, ...]
    dtype: str
    layout: str
    backend: str
    # Past the tolerance, our back ends are wrong. A peer never promised it, and is only inexact.
    status: Literal["ok", "wrong", "inexact", "refused"] = "ok"
    reason: str | None = None
    error: dict[str, float] = field(default_factory=dict)
    share_of_bar: dict[str, float] = field(default_factory=dict)
    forward_us: float | None = None
    backward_us: float | None = None
    speedup_over_cudnn: float | None = None
    modes: dict[str, str] = field(default_factory=dict)  # cuDNN's fastest, by direction
    ill_conditioned: bool = False  # the tolerance could ask little or nothing of some channel
    floor_us: dict[str, float] = field(default_factory=dict)  # by direction, for the user's row
    convolution: str | None = None  # the depthwise one that follows, as 3x3/2 for a stride of 2

    def take(self, grade: Grade, if_off: Literal["wrong", "inexact"]) -> None:
        self.share_of_bar, self.error = grade.shares, grade.errors
        self.ill_conditioned = grade.ill_conditioned
        if grade.off:
            self.status, self.reason = if_off, ", ".join(grade.off)

    def microseconds_like(self, other: "Row") -> float:
        """For the directions that the other was timed in."""
        return self.microseconds if other.backward_us else self.forward_us or 0

    @property
    def microseconds(self) -> float:
        return (self.forward_us or 0) + (self.backward_us or 0)

    @property
    def label(self) -> str:
        return f"{self.backend} on {shape_text(self.shape)} {self.dtype} {self.arrangement}"

    @property
    def arrangement(self) -> str:
        return " ".join(filter(None, (self.layout.upper(), self.convolution)))


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def passed(rows: list[Row]) -> bool:
    """A check that ran nothing, or nothing of the user's, has not."""
    asked = [row for row in rows if row.backend == USERS_BACKEND] or rows
    ran = any(row.status != "refused" for row in asked)
    return ran and all(row.status != "wrong" for row in rows)


def print_json(rows: list[Row], facts: dict[str, Any]) -> None:
    results = [_without_infinities(asdict(row)) for row in rows]
    print(json.dumps({"ok": passed(rows), **facts, "results": results}, indent=2))


def print_summary(rows: list[Row], facts: dict[str, Any], verbose: bool) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.width = max(console.width, 100)
    console.print(_verdict(rows), style="green" if passed(rows) else STYLES["wrong"])
    for name in dict.fromkeys(row.backend for row in rows):
        console.print(f"  {name}: {_line([row for row in rows if row.backend == name])}")
    if floors := [row.floor_us for row in rows if row.floor_us]:
        forward, backward = (sum(each[way] for each in floors) for way in ("forward", "backward"))
        console.print(f"  floor: {_times(forward, backward)}, a copy and an add. {BY_THE_CLOCK}")
    for name, reason in facts["missing"].items():
        console.print(f"  {name} is missing: {reason}")
    for device in facts["devices"]:
        console.print(device)
    for row in rows:
        if row.status == "wrong" or (row.status != "ok" and (verbose or not passed(rows))):
            console.print(f"{row.status}: {row.label}: {row.reason}", style=STYLES[row.status])
    if not verbose:
        console.print("Times are sums over the runs. --verbose adds a row for each.")
        return
    for dtype in dict.fromkeys(row.dtype for row in rows):
        console.print(_table(dtype, [row for row in rows if row.dtype == dtype]), soft_wrap=False)
    console.print(LEGEND)


def _verdict(rows: list[Row]) -> str:
    peers = [name for name, backend in BY_NAME.items() if backend.peer]
    whose = {
        "your functions": [row for row in rows if row.backend == USERS_BACKEND],
        "nbnorm's kernels": [row for row in rows if row.backend not in (USERS_BACKEND, *peers)],
    }
    whose = {name: own for name, own in whose.items() if own} or {"cuDNN": rows}
    counts = (
        f"{sum(row.status == 'ok' for row in own)} of {len(own)} runs of {name}"
        for name, own in whose.items()
    )
    verdict = "Passed" if passed(rows) else "FAILED"
    vague = sum(row.ill_conditioned for own in whose.values() for row in own)
    caveat = f" {vague} could be judged only in part." * bool(vague)
    return f"{verdict}: {' and '.join(counts)} are within the tolerance.{caveat}"


def _line(rows: list[Row]) -> str:
    """One back end's."""
    counts = Counter(row.status for row in rows)
    parts = [", ".join(f"{count} {status}" for status, count in counts.items())]
    if vague := sum(row.ill_conditioned for row in rows):
        parts.append(f"{vague} judged only in part (ill-conditioned)")
    if ran := [row for row in rows if row.error]:
        names = dict.fromkeys(name for row in ran for name in row.error)
        largest = {name: np.max([row.error.get(name, 0) for row in ran]) for name in names}
        parts.append(", ".join(f"{name} error {error:.1e}" for name, error in largest.items()))
        forward = sum(row.forward_us or 0 for row in ran)
        parts.append(_times(forward, sum(row.backward_us or 0 for row in ran)))
    if timed := [
        (row.speedup_over_cudnn, row.microseconds) for row in ran if row.speedup_over_cudnn
    ]:
        rivals = sum(speedup * time for speedup, time in timed)
        parts.append(f"{rivals / sum(time for _, time in timed):.2f}x cuDNN")
    return "; ".join(parts)


def _times(forward: float, backward: float) -> str:
    return f"forward {forward:,.0f} us" + f", backward {backward:,.0f} us" * bool(backward)


def _table(dtype: str, rows: list[Row]) -> Table:
    table = Table(title=dtype, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for position, heading in enumerate(HEADINGS):
        table.add_column(heading, justify="left" if position < 3 else "right", overflow="fold")
    for row in rows:
        figures: list[str] = [row.status]
        if row.error:
            figures = [
                *(f"{row.error[name]:.1e}" if name in row.error else "-" for name in ("y", "dx")),
                f"{max(row.share_of_bar.values()):.2g}",
                f"{row.microseconds:,.0f}",
                f"{row.speedup_over_cudnn:.2f}x" if row.speedup_over_cudnn else "-",
            ]
        names = shape_text(row.shape), row.arrangement, row.backend
        table.add_row(*names, *figures, style=STYLES.get(row.status))
    return table


def _without_infinities(value: Any) -> Any:
    """JSON has none: they become null."""
    if isinstance(value, dict):
        return {key: _without_infinities(entry) for key, entry in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
