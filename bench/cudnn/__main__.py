"""Time nbnorm.cudnn's convolutions and LSTM against PyTorch's cuDNN calls, and watch its memory."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from nbnorm.cli.info import gather

from ..output.tables import Row, markdown, markdown_row

PARTS = ("convolution", "lstm", "memory")
HEADS = ["Work", "Pass", "nbnorm, ms", "PyTorch, ms", "Ratio"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cudnn", description=__doc__)
    # One setting to a process: PyTorch keeps a shape's first choice, however it was made.
    parser.add_argument("--autotune", action="store_true", help="for both sides' convolutions")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--json", type=Path, help="write every time to this file")
    options = parser.parse_args()
    facts = gather()
    if "cudnn" in facts["missing"]:
        parser.error(facts["missing"]["cudnn"])
    import torch  # --help should not need PyTorch

    from . import convolutions, lstm, memory

    torch.backends.cudnn.benchmark = options.autotune
    parts = options.only or PARTS
    print(*facts["devices"][1:], facts["versions"], f"autotune: {options.autotune}", sep="\n")
    print("", markdown([HEADS]), sep="\n")
    rows: list[Row] = []
    for setting in convolutions.SETTINGS if "convolution" in parts else ():
        times = convolutions.time_convolutions(setting, options.autotune)
        rows += report(f"ResNet-50, {setting}", times)
    for setting in lstm.SETTINGS if "lstm" in parts else ():
        rows += report(f"LSTM, {setting}", lstm.time_lstm(setting), total=False)
    in_use = memory.memory_in_use() if "memory" in parts else {}
    for name, (before, after) in in_use.items():
        print(f"{name}: {before:,} bytes before {memory.CALLS:,} calls of each, {after:,} after")
    if options.json:
        results = {"autotune": options.autotune, "results": rows, "memory": in_use}
        options.json.write_text(json.dumps(facts | results, indent=1))


def report(work: str, rows: list[Row], total: bool = True) -> list[Row]:
    groups = {row["pass"]: [each for each in rows if each["pass"] == row["pass"]] for row in rows}
    for name, group in (groups | {"all": rows} if total else groups).items():
        ours, theirs = (
            sum(row["count"] * row[side] for row in group) / 1e3 for side in ("nbnorm", "torch")
        )
        figures = f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.3f}"
        print(markdown_row([work, name, *figures]), flush=True)
    return [{"work": work, **row} for row in rows]


if __name__ == "__main__":
    main()
