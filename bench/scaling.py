"""Time at ten times the usual tensor, on each back end that is present: python -m bench.scaling."""

from __future__ import annotations

import numpy as np

from nbnorm.backends import BY_NAME
from nbnorm.cli.check.timing import microseconds
from nbnorm.cli.info import missing_backends
from nbnorm.testing.arrays.transfer import LAYOUTS
from nbnorm.testing.oracle.cases import Case

from .output.tables import markdown, markdown_row

BATCH, SAMPLE = 32, (64, 56, 56)  # of ResNet-50's first stage


def case_of(batch: int, layout: str) -> Case:
    """One sample, repeated: drawing them all would take longer than the timing."""
    sample = np.random.default_rng(0).standard_normal((1, *SAMPLE), np.float32)
    sample = LAYOUTS[layout](sample)
    x = np.empty_like(sample, shape=(batch, *SAMPLE))
    x[...] = sample
    return Case(x, x, *np.ones((4, SAMPLE[0]), np.float32))


def main() -> None:
    missing = missing_backends()
    print(f"Forward plus backward on float32 samples of {SAMPLE}, in microseconds\n")
    print(markdown([["Back end", "Layout", f"Batch {BATCH}", f"Batch {10 * BATCH}", "Ratio"]]))
    for layout in LAYOUTS:
        cases = case_of(BATCH, layout), case_of(10 * BATCH, layout)
        for name, backend in BY_NAME.items():
            if name not in missing:
                usual, large = (sum(microseconds(case, backend)) for case in cases)
                figures = f"{usual:.0f}", f"{large:.0f}", f"{large / usual:.1f}"
                print(markdown_row([name, layout, *figures]))


if __name__ == "__main__":
    main()
