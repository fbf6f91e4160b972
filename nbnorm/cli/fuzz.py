"""Check the back ends, or your own batch norm, against float64 on generated problems."""

import argparse
import math
import re
from collections.abc import Callable

from ..kernels.dtypes import FLOATS
from ..testing.candidate import ROLES
from ..testing.implementations import NAMES
from ..testing.problem import LAYOUTS
from ..testing.scope import LARGEST, RANKS, Scope
from .errors import UsageError
from .fuzz_output import CTRL_C, print_json, print_summary
from .interrupts import INTERRUPTED
from .workers import Subject, Workers

TARGET = "package.module:function"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "forward",
        nargs="?",
        type=_target,
        metavar=TARGET,
        help="your forward(x, weight, bias, eps) (default: nbnorm's back ends)",
    )
    for role, signature in (
        ("backward", "dy, x, weight, eps"),
        ("inference", "x, weight, bias, mean, var, eps"),
        ("update", "x, mean, var, momentum"),
    ):
        add(f"--{role}", type=_target, metavar=TARGET, help=f"your {role}({signature})")
    add("--device", choices=("cpu", "cuda"), help="pass your functions NumPy or CuPy arrays")
    add("--strict", action="store_true", help="hold your functions to nbnorm's own tolerance")
    add("--ddof", type=int, choices=(0, 1), help="1 if you normalize with the n-1 variance")
    add("--running-ddof", type=int, choices=(0, 1), help="0 if you track the n variance")
    add("--backend", choices=NAMES, action="append", help="may be repeated (default: all found)")
    add("--dtype", choices=FLOATS, action="append", help="may be repeated")
    add("--layout", choices=LAYOUTS, action="append", help="may be repeated")
    add("--rank", type=int, choices=range(2, 9), action="append", help="may be repeated")
    add("--max-size", type=_at_least(2), default=LARGEST, help="the most elements in x")
    add("--examples", type=_at_least(1), default=200, help="problems (default: 200)")
    add("--seed", type=_at_least(0), help="fixes the problems (default: a new one)")
    add("--jobs", type=_at_least(1), default=1, help="processes (default: 1)")
    add("--timeout", type=_at_least(1), default=120, help="seconds after which a call has hung")
    add("--time-limit", type=_at_least(1), help="seconds after which no problem is begun")
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    from .campaign import campaign  # it imports Hypothesis, which the other commands do not need

    subject, scope = _subject(options), _scope(options)
    workers = Workers(subject, min(options.jobs, options.examples), options.timeout)
    limit = options.time_limit or math.inf
    outcome = campaign(workers, scope, options.examples, options.seed, options.jobs, limit)
    (print_json if options.json else print_summary)(outcome)
    return INTERRUPTED if outcome.stopped_by == CTRL_C else int(bool(outcome.report.findings))


def _subject(options: argparse.Namespace) -> Subject:
    if options.forward is None:
        for name in (*ROLES, "device", "strict", "ddof", "running_ddof"):
            if getattr(options, name) is not None and getattr(options, name) is not False:
                raise UsageError(f"--{name.replace('_', '-')} goes with a forward, as {TARGET}")
        return Subject(backends=tuple(options.backend or ()))
    if options.backend:
        raise UsageError(f"--backend picks among nbnorm's own, and not with {options.forward}")
    targets = {role: getattr(options, role) for role in ROLES if getattr(options, role)}
    return Subject(targets, options.device or "cpu", options.strict)


def _scope(options: argparse.Namespace) -> Scope:
    plain = options.forward is not None
    return Scope(
        dtypes=options.dtype or (["float32"] if plain else list(FLOATS)),
        layouts=options.layout or (["channels_first"] if plain else list(LAYOUTS)),
        ranks=options.rank or RANKS,
        max_size=options.max_size,
        inference=not plain or options.inference is not None,
        plain=plain,
        ddof=options.ddof or 0,
        running_ddof=1 if options.running_ddof is None else options.running_ddof,
    )


def _target(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
        raise argparse.ArgumentTypeError(f"must be written as {TARGET}, got {text!r}")
    return text


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be an integer from {least} up, got {text!r}")
        return int(text)

    return parse
