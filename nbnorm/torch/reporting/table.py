"""What `compare` measured, and the advice that follows from it."""

import math
from dataclasses import dataclass

from .trials import WAYS

HEADS = "Way", "Clock, ms", "Device, ms", "Peak, MiB", "Output diff", "Gradient diff"
NOISE = 1.03  # a way that asks more of the program must gain more than this
UNSTEADY = 0.2  # a way's spread, from which the advice may be chance
HOST_BOUND = 1.15  # the clock over device time, from which the GPU is waiting for the host


@dataclass
class Row:
    """For one step. A figure is None where it does not apply."""

    clock_ms: float | None = None
    device_ms: float | None = None
    peak_bytes: int | None = None
    output_difference: float | None = None  # from stock eager's first step, relative to its norm
    gradient_difference: float | None = None
    failure: str = ""
    loss: float | None = None  # of the first step
    spread: float = 0.0  # the interquartile range of the clock's rounds, over their median

    @property
    def is_finite(self) -> bool:
        differences = self.output_difference, self.gradient_difference
        return all(math.isfinite(each or 0) for each in differences)


@dataclass(frozen=True)
class Comparison:
    """Print it."""

    rows: dict[str, Row]  # by the way's name
    norms: str = "batch"
    is_random: bool = False  # the model draws random numbers
    ran_alone: bool = False  # it has layers that would have gathered from other ranks
    is_converted: bool = False

    @property
    def best(self) -> str | None:
        """The simplest way that is as fast as any, by the clock. It is finite if any way is."""
        ran = {name: row for name, row in self.rows.items() if row.clock_ms}
        finite = {name: row for name, row in ran.items() if row.is_finite}
        clocks = {name: row.clock_ms or 0 for name, row in (finite or ran).items()}
        return next((n for n, ms in clocks.items() if ms <= NOISE * min(clocks.values())), None)

    def __str__(self) -> str:
        width = max(len(WAYS[name].title) for name in self.rows)
        lines = ["  ".join([HEADS[0].ljust(width), *HEADS[1:]])]
        for name, row in self.rows.items():
            cells = [f"failed: {row.failure}"] if row.failure else _cells(row)
            lines.append("  ".join([WAYS[name].title.ljust(width), *cells]))
        if self.is_random and any(WAYS[name].compiled for name in self.rows):
            lines.append("The model draws random numbers, and compiled code draws other ones.")
        if self.ran_alone:
            lines.append("SyncBatchNorm ran as plain batch norm, without the other ranks.")
        if (spread := max(row.spread for row in self.rows.values())) > UNSTEADY:
            lines.append(
                f"The clock varied by {spread:.0%} between rounds, so the advice may be chance. "
                "Compare again while nothing else runs."
            )
        return "\n".join([*lines, "", *self._advice()])

    __repr__ = __str__  # for a notebook

    def _advice(self) -> list[str]:
        if (best := self.best) is None:
            return ["No way ran."]
        first = next(name for name, row in self.rows.items() if row.clock_ms)
        lines = list(dict.fromkeys(map(self._pace, (first, best))))
        if best == "stock":
            lines.append("Stock eager PyTorch is best of the ways that were timed.")
            return lines + ["model = nbnorm.torch.revert(model)"] * self.is_converted
        gain = (self.rows[first].clock_ms or 0) / (self.rows[best].clock_ms or 1)
        over = "" if best == first else f", {gain:.2f}x as fast as {WAYS[first].title}"
        return [
            *lines,
            f"Use {WAYS[best].title}{over}:",
            WAYS[best].line(self.norms),
        ]

    def _pace(self, name: str) -> str:
        row, title = self.rows[name], WAYS[name].title
        if not (row.clock_ms and row.device_ms):
            if row.peak_bytes is None:
                return "The model is on the CPU, so the host sets the pace."
            return "The GPU could not be profiled, so it is not known what sets the pace."
        if row.clock_ms < HOST_BOUND * row.device_ms:
            return f"With {title}, the GPU sets the pace."
        idle = 1 - row.device_ms / row.clock_ms
        return f"With {title}, the host sets the pace: the GPU idles for {idle:.0%} of a step."


def _cells(row: Row) -> list[str]:
    peak = None if row.peak_bytes is None else row.peak_bytes / 2**20
    values = row.clock_ms, row.device_ms, peak, row.output_difference, row.gradient_difference
    return [
        ("-" if value is None else format(value, style)).rjust(len(head))
        for value, style, head in zip(
            values, (".2f", ".2f", ".0f", ".0e", ".0e"), HEADS[1:], strict=True
        )
    ]
