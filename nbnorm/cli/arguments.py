"""The arguments that `nbnorm check` and `nbnorm fuzz` share."""

import argparse
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from math import prod
from typing import Any

from ..testing.arrays.libraries import DEVICES, LIBRARIES
from ..testing.oracle.bounds import TOLERANCES
from .terminal import UsageError

TARGET = "package.module:function"
MOST_ELEMENTS = sys.maxsize // 8  # that NumPy can address in float64


def add_target(parser: argparse.ArgumentParser) -> Any:
    """The user's own functions. Returns the group of their flags."""
    forward = "your forward(x, weight, bias, eps)"
    parser.add_argument("forward", nargs="?", type=target, metavar=TARGET, help=forward)
    group = parser.add_argument_group("your functions")
    add = group.add_argument
    add("--backward", type=target, metavar=TARGET, help="your backward(dy, x, weight, eps)")
    add("--device", choices=DEVICES, help="pass them NumPy or CuPy arrays (default: cpu)")
    add("--arrays", choices=LIBRARIES, help="pass them that library's arrays instead")
    add(
        "--tolerance",
        type=lambda text: text.replace("-", "_"),
        choices=TOLERANCES,
        help="what to hold them to (default: two_pass)",
    )
    return group


def refuse_without_a_target(options: argparse.Namespace, names: list[str]) -> None:
    for name in names:
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise UsageError(f"--{name.replace('_', '-')} goes with a forward, as {TARGET}")


def refuse_beside(options: argparse.Namespace, chosen: str, names: list[str]) -> None:
    for name in names:
        if all(getattr(options, name) is not unset for unset in (None, False)):
            flag = "a function" if name == "forward" else f"--{name.replace('_', '-')}"
            if (name, getattr(options, name)) != ("norm", "batch"):
                raise UsageError(f"{flag} does not go with {chosen}")


def load(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as under `python -m nbnorm`
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(f"cannot load {name}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise UsageError(f"{name} must be a function, got {type(function).__name__}")
    return function


def target(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
        raise argparse.ArgumentTypeError(f"must be written as {TARGET}, got {text!r}")
    return text


def shape(text: str) -> tuple[int, ...]:
    words = re.split(r"[\s,x]+", text.strip("()[], "))
    if len(words) < 2 or not all(word.isdecimal() and int(word) for word in words):
        raise argparse.ArgumentTypeError(
            f"must be two or more positive integers, as 32,64,56,56, got {text!r}"
        )
    lengths = tuple(map(int, words))
    if prod(lengths) > MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(
            f"must have at most {MOST_ELEMENTS} elements, got {text!r}"
        )
    return lengths


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be an integer from {least} up, got {text!r}")
        return int(text)

    return parse
