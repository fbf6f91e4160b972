"""What the comparisons with PyTorch share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

AGREEMENT = 1e-2  # of the largest value; both sides may round to 11 bits
Calls = dict[str, Callable[..., Any]]  # by implementation


class Setting(NamedTuple):
    dtype: str
    tensor_cores: Any
    layout: str = ""

    def __str__(self) -> str:
        tf32 = {"auto": "TF32", "never": "no TF32"}[self.tensor_cores]
        return " ".join(filter(None, (self.dtype, self.layout, tf32 * (self.dtype == "float32"))))


def check(what: str, ours: Any, theirs: Any) -> None:
    error = (ours.float() - theirs.float()).abs().max().item()
    if not error <= AGREEMENT * theirs.abs().max().item():
        raise SystemExit(f"{what} differs from PyTorch's by {error:.2g}")
