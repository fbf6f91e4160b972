"""What `nbnorm check` found, as tables or as JSON."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table

from ..backends import BY_NAME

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

    @property
    def microseconds(self) -> float:
        return (self.forward_us or 0) + (self.backward_us or 0)

    @property
    def label(self) -> str:
        return f"{self.backend} on {shape_text(self.shape)} {self.dtype} {self.layout.upper()}"


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def print_json(rows: list[Row], facts: dict[str, Any]) -> None:
    ok = all(row.status != "wrong" for row in rows)
    report = {"ok": ok, **facts, "results": [_without_infinities(asdict(row)) for row in rows]}
    print(json.dumps(report, indent=2))


def print_tables(rows: list[Row], facts: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 80)
    console.print(*facts["devices"], sep="\n")
    for dtype in dict.fromkeys(row.dtype for row in rows):
        console.print(_table(dtype, [row for row in rows if row.dtype == dtype]))
    console.print(LEGEND, "", sep="\n")
    for name, reason in facts["missing"].items():
        console.print(f"{name} is missing: {reason}", soft_wrap=True)
    for row in rows:
        if row.status != "ok":
            off = ", ".join(name for name, share in row.share_of_bar.items() if share > 1)
            console.print(
                f"{row.status}: {row.label}: {row.reason or off}", style=STYLES[row.status]
            )
    peers = [name for name, backend in BY_NAME.items() if backend.peer]
    ours = [row for row in rows if row.backend not in peers]
    right = sum(row.status == "ok" for row in ours)
    verdict = f"{right} of {len(ours)} runs of nbnorm's kernels are within the tolerance."
    console.print(verdict, style="green" if right == len(ours) else STYLES["wrong"])


def _table(dtype: str, rows: list[Row]) -> Table:
    table = Table(title=dtype, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for position, heading in enumerate(HEADINGS):
        table.add_column(heading, justify="left" if position < 3 else "right", overflow="fold")
    for row in rows:
        figures = ["refused"]
        if row.status != "refused":
            figures = [
                *(f"{error:.1e}" for error in row.error.values()),
                f"{max(row.share_of_bar.values()):.2g}",
                f"{row.microseconds:,.0f}",
                f"{row.speedup_over_cudnn:.2f}x" if row.speedup_over_cudnn else "-",
            ]
        names = shape_text(row.shape), row.layout.upper(), row.backend
        table.add_row(*names, *figures, style=STYLES.get(row.status))
    return table


def _without_infinities(value: Any) -> Any:
    """JSON has none: they become null."""
    if isinstance(value, dict):
        return {key: _without_infinities(entry) for key, entry in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
