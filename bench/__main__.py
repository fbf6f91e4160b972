"""Time nbnorm beside cuDNN, PyTorch's own kernels and the bandwidth bound."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any, get_args

from nbnorm.cli.display import progress_bar
from nbnorm.cli.info import gather
from nbnorm.kernels.dtypes import FLOATS
from nbnorm.kernels.tensor.layout import ReductionView, dense_layout, reduction_view

from .suites import DTYPES, ENGINES, LAYOUTS, Work, suites
from .tables import Row, resnet_table, shapes_table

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
    from . import cpu, host, plots  # they import PyTorch, which --help should not need

    options.out.mkdir(parents=True, exist_ok=True)
    parts = options.only or PARTS
    print(*results["devices"], results["versions"], sep="\n")
    if "host" in parts:
        results |= host.report() | {"first_call_s": host.first_call_seconds()}
        print(f"import and first call: {results['first_call_s']:.2f} s")
    if "cpu" in parts:
        results["cpu_ms"] = {layout: cpu.measure(layout) for layout in LAYOUTS}
        print(*map(cpu.summary, LAYOUTS, results["cpu_ms"].values()), sep="\n")
    results["rows"] = rows = measure_layers(options, parts)
    (options.out / "results.json").write_text(json.dumps(results))
    if rows:
        print("", resnet_table(rows), "", shapes_table(rows), sep="\n")
        plots.draw(results, options.out)


def measure_layers(options: argparse.Namespace, parts: Any) -> list[Row]:
    from .engines import compile_ahead
    from .implementations import IMPLEMENTATIONS, CudnnGraph, Inductor
    from .layers import Workload

    filters = options.dtype, options.layout, options.work
    rows = [
        {"suite": suite, **group._asdict(), "shape": shape, "count": count}
        for suite, (groups, shapes) in suites(options.batch).items()
        for group in groups
        if suite in parts
        and all(field in (only or [field]) for field, only in zip(group, filters, strict=True))
        for shape, count in shapes.items()
        if group.layout == "NCHW" or len(shape) > 2
    ]
    implementations = IMPLEMENTATIONS | ({"inductor": Inductor} if options.inductor else {})
    row: Row
    problems = []
    for row in rows:
        problems += CudnnGraph.problems(_view(row), row["work"])
    compile_ahead(problems, options.engines)
    with progress_bar() as progress:
        for row in progress.track(rows, description="layers"):
            row |= Workload(row["shape"], row["dtype"], row["layout"], row["work"]).measure(
                implementations, options.engines
            )
    return rows


def _view(row: Row) -> ReductionView:
    axes = tuple(range(len(row["shape"])))
    order = axes if row["layout"] == "NCHW" else (0, *axes[2:], 1)
    return reduction_view(dense_layout(row["shape"], order, FLOATS[row["dtype"]]), (1,))


if __name__ == "__main__":
    main()
