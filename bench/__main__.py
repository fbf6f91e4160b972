"""Time nbnorm beside cuDNN, PyTorch's own kernels and the bandwidth bound."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any, get_args

from nbnorm.cli.info import gather
from nbnorm.cli.terminal import progress_bar
from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.tensor.layout import ReductionView, dense_layout, grouped_view, reduction_view

from .output import tables
from .output.tables import Row
from .suites import DTYPES, ENGINES, LAYOUTS, Site, Work, suites

PARTS = (*suites(1), "host", "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--work", choices=get_args(Work), action="append")
    parser.add_argument("--batch", type=int, default=128, help="ResNet-50's (default: 128)")
    parser.add_argument(
        "--engines",
        type=int,
        default=ENGINES,
        help="how many of cuDNN's graph engines to time; 99 is all (default: %(default)s)",
    )
    parser.add_argument("--inductor", action="store_true", help="time torch.compile too; slow")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), help="for JSON and plots"
    )
    options = parser.parse_args()
    if options.engines < 1:
        parser.error(f"--engines must be 1 or more, got {options.engines}")
    results = gather()
    for reason in results["missing"].values():
        parser.error(reason)
    from . import cpu, host  # they import PyTorch, which --help should not need
    from .output import plots

    options.out.mkdir(parents=True, exist_ok=True)
    parts = options.only or PARTS
    print(*results["devices"], results["versions"], sep="\n")
    if "host" in parts:
        results |= host.report() | {"first_call_s": host.first_call_seconds()}
        print(f"import and first call: {results['first_call_s']:.2f} s")
        cold, warm = results["first_step_s"] = host.first_step_seconds()
        print(f"ResNet-50's first step: {cold:.1f} s with an empty cache, then {warm:.1f} s")
    if "cpu" in parts:
        results["cpu_ms"] = {layout: cpu.measure(layout) for layout in LAYOUTS}
        print(*map(cpu.summary, LAYOUTS, results["cpu_ms"].values()), sep="\n")
    rows = chosen_rows(options, parts)
    try:
        measure_layers(rows, options)
    finally:  # what was measured before a failure is kept
        results["rows"] = rows = [row for row in rows if "times" in row]
        (options.out / "results.json").write_text(json.dumps(results))
        print_tables(rows)
    if tables.batch_norm_rows(rows):
        plots.draw(results, options.out)


def chosen_rows(options: argparse.Namespace, parts: Any) -> list[Row]:
    filters = options.dtype, options.layout, options.work
    return [
        {"suite": suite, **group._asdict(), **site._asdict(), "count": count}
        for suite, (groups, sites) in suites(options.batch).items()
        for group in groups
        if suite in parts
        and all(field in (only or [field]) for field, only in zip(group, filters, strict=True))
        for site, count in sites.items()
        if group.layout == "NCHW" or len(site.shape) > 2
    ]


def measure_layers(rows: list[Row], options: argparse.Namespace) -> None:
    """Adds the times to each row."""
    from . import inductor
    from .layers import Workload
    from .peers import engines
    from .peers.group_norm import BY_NORM

    computations = [
        computation
        for row in rows
        for kind in BY_NORM[row["norm"]].values()
        for computation in kind.computations(_view(row), row["work"])
    ]
    engines.compile_ahead(computations, options.engines)
    if options.inductor:
        inductor.compile_ahead(map(_arguments, rows))
    with progress_bar() as progress:
        for row in progress.track(rows, description="layers"):
            kinds = BY_NORM[row["norm"]]
            if options.inductor:
                kinds = kinds | {"inductor": inductor.BY_NORM[row["norm"]]}
            row |= Workload(*_arguments(row)).measure(kinds, options.engines)


def print_tables(rows: list[Row]) -> None:
    if batch := tables.batch_norm_rows(rows):
        print("", tables.resnet_table(batch), "", tables.shapes_table(batch), sep="\n")
    grouped = [row for row in rows if row["groups"]]
    for suite in dict.fromkeys(row["suite"] for row in grouped):
        own = [row for row in grouped if row["suite"] == suite]
        print(f"\nSuite {suite}, forward plus backward", tables.group_sums_table(own), sep="\n\n")
        print("", tables.group_shapes_table(own), "", *tables.excuses(own), sep="\n")


def _arguments(row: Row) -> tuple[Site, str, str, Work]:
    return Site(row["shape"], row["norm"], row["groups"]), row["dtype"], row["layout"], row["work"]


def _view(row: Row) -> ReductionView:
    axes = tuple(range(len(row["shape"])))
    order = axes if row["layout"] == "NCHW" else (0, *axes[2:], 1)
    layout = dense_layout(row["shape"], order, FLOATS[row["dtype"]])
    return grouped_view(layout, 1, row["groups"]) if row["groups"] else reduction_view(layout, (1,))


if __name__ == "__main__":
    main()
