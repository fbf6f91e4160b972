"""Time training forward plus backward beside cuDNN, PyTorch's own kernels and the memory floor."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from nbnorm.cli.info import gather
from nbnorm.cli.networks import RESNET50, YOLO, shapes
from nbnorm.cli.report import shape_text

ODD_SHAPES = [
    (4096, 1024),
    (1048576, 64),
    (256, 4096),
    (125000, 50),
    (136000, 16, 16),
    (32, 512, 1000),
    (64, 3, 224, 224),
    (64, 58, 28, 28),
    (2, 256, 50, 76),
    (2, 32, 128, 128, 128),
]
SUITES: dict[str, dict[tuple[int, ...], int]] = {
    "resnet50": shapes(RESNET50, 128),
    "yolo": shapes(YOLO, 16),
    "odd": dict.fromkeys(ODD_SHAPES, 1),
}
HEADINGS = ("floor", "nbnorm", "cuDNN", "native", "of floor", "vs cuDNN", "vs native")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, action="append")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), action="append")
    parser.add_argument("--layout", choices=("NCHW", "NHWC"), action="append")
    parser.add_argument("--json", type=Path, help="write every time to this file")
    options = parser.parse_args()
    facts = gather()
    for reason in facts["missing"].values():
        parser.error(reason)
    from .layers import Workload  # it imports PyTorch, which --help should not need

    print(*facts["devices"][1:], facts["versions"], sep="\n")
    everything = []
    for suite in options.suite or SUITES:
        for dtype in options.dtype or ("float32", "float16"):
            for layout in options.layout or ("NCHW", "NHWC"):
                print(f"\n{f'{suite} {dtype} {layout}, us':<28}", *(f"{h:>9}" for h in HEADINGS))
                rows = []
                for shape, count in SUITES[suite].items():
                    if layout == "NCHW" or len(shape) > 2:
                        row = {"suite": suite, "dtype": dtype, "layout": layout, "shape": shape}
                        rows.append(
                            row
                            | {"count": count}
                            | Workload(shape, dtype, layout, "plain").measure({})
                        )
                        print_line(shape_text(shape), [rows[-1] | {"count": 1}])
                if suite == "resnet50":
                    print_line("all 53 layers", rows)
                everything += rows
    if options.json:
        options.json.write_text(json.dumps({**facts, "results": everything}, indent=1))


def print_line(label: str, rows: list[dict[str, Any]]) -> None:
    floor, ours, cudnn, native = (
        sum(row["count"] * fastest(row, name) for row in rows)
        for name in ("floor", "nbnorm", "cudnn", "torch native")
    )
    times = (f"{time:9.1f}" for time in (floor, ours, cudnn, native))
    print(f"{label:<28}", *times, f"{floor / ours:9.0%} {cudnn / ours:8.2f}x {native / ours:8.2f}x")


def fastest(row: dict[str, Any], prefix: str) -> float:
    """Forward plus backward, each at its best among the contestants whose names start so."""
    times = [pair for name, pair in row["times"].items() if name.startswith(prefix)]
    return sum(map(min, zip(*times, strict=True))) if times else float("nan")


if __name__ == "__main__":
    main()
