"""Check the back ends, or your own norm, against float64 on generated problems."""

import argparse
import math

from ...kernels import convolution
from ...kernels.dtypes import FLOATS
from ...kernels.formulas import activations
from ...protocol import require_gpu
from ...testing.generate.scope import (
    NORMS,
    RANKS,
    Scope,
    choices_of_a_norm,
    ranks_of_a_norm,
    scope_of_a_candidate,
)
from ...testing.judges.candidate import chosen_tolerance
from ...testing.judges.functions import ROLES, SAVED, modes_of
from ...testing.judges.implementations import NAMES
from ...testing.problem import LAYOUTS
from ..arguments import (
    TARGET,
    add_target,
    at_least,
    refuse_beside,
    refuse_without_a_target,
    shape,
    target,
)
from ..terminal import INTERRUPTED, UsageError
from .report import CTRL_C, print_json, print_summary
from .workers import Subject, Workers

# Flags that are `fuzz`'s options of the same name.
NORM = ("norm", "num_groups")
CONVENTIONS = ("activation", "negative_slope", "eps", "momentum")
DIVISORS = ("ddof", "running_ddof", "backward_ddof")
NOT_FOR_KERNELS = ("arrays", "tolerance", "strict", "saved", "backend", "layout", "rank")
TIMEOUT = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_target(parser).add_argument
    for role, signature in (
        ("inference", "x, weight, bias, mean, var, eps"),
        ("update", "x, mean, var, momentum"),
    ):
        add(f"--{role}", type=target, metavar=TARGET, help=f"your {role}({signature})")
    add("--strict", action="store_true", help="the same as --tolerance strict")
    add("--activation", choices=activations.NAMES, help="the one that they fuse")
    add("--negative-slope", type=float, help="leaky ReLU's (default: 0.1)")
    add("--saved", choices=SAVED, action="append", help="what follows y; may be repeated")
    add("--eps", type=float, action="append", help="keep to this; may be repeated")
    add("--momentum", type=float, action="append", help="keep to this; may be repeated")
    add("--shape", type=shape, action="append", help="keep to this; may be repeated")
    add("--ddof", type=int, choices=(0, 1), help="1 if you normalize with the n-1 variance")
    add("--running-ddof", type=int, choices=(0, 1), help="0 if you track the n variance")
    add("--backward-ddof", type=int, choices=(0, 1), help="0 for Darknet's backward")
    add = parser.add_argument_group("your kernels").add_argument
    add("--kernels", metavar="FILE.py", help="with any of the ten plain kernels")
    add("--only", metavar="KERNEL", action="append", help="one of them; may be repeated")
    add = parser.add_argument
    add("--norm", choices=NORMS, default="batch", help="(default: batch)")
    add("--num-groups", type=at_least(1), action="append", help="may be repeated")
    add("--depthwise", action="store_true", help="batch norm inside a depthwise convolution")
    add("--backend", choices=NAMES, action="append", help="may be repeated (default: all found)")
    add("--dtype", choices=FLOATS, action="append", help="may be repeated")
    add("--layout", choices=LAYOUTS, action="append", help="may be repeated")
    add("--rank", type=int, choices=range(2, 9), action="append", help="may be repeated")
    add("--max-size", type=at_least(2), help="the most elements in x")
    add("--finite", action="store_true", help="put no NaN or infinity in the inputs")
    add("--examples", type=at_least(1), default=200, help="problems (default: 200)")
    add("--seed", type=at_least(0), help="fixes the problems (default: a new one)")
    add("--jobs", type=at_least(1), default=1, help="processes (default: 1)")
    add("--timeout", type=at_least(1), help="seconds after which a call has hung")
    add("--time-limit", type=at_least(1), help="seconds after which no problem is begun")
    add("-v", "--verbose", action="store_true", help="also print the coverage and the errors")
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    # These import Hypothesis and greenlet, which the other commands do not need.
    if options.kernels is not None:
        from .kernels import fuzz_file

        others = [*ROLES, *NOT_FOR_KERNELS, *NORM, *CONVENTIONS, *DIVISORS, "depthwise"]
        refuse_beside(options, "--kernels", others)
        return fuzz_file(options)
    from .campaign import campaign

    if options.only:
        raise UsageError("--only goes with --kernels")
    if options.depthwise:
        refuse_beside(options, "--depthwise", [*ROLES, *NORM, "layout", "rank"])
    targets = {role: getattr(options, role) for role in ROLES if getattr(options, role)}
    try:
        subject, scope = _yours(options, targets) if targets else _ours(options)
    except ValueError as error:
        raise UsageError(error) from error
    workers = Workers(subject, min(options.jobs, options.examples), options.timeout or TIMEOUT)
    limit = options.time_limit or math.inf
    outcome = campaign(workers, scope, options.examples, options.seed, options.jobs, limit)
    if options.json:
        print_json(outcome)
    else:
        print_summary(outcome, options.verbose)
    return INTERRUPTED if outcome.stopped_by == CTRL_C else int(bool(outcome.report.findings))


def _ours(options: argparse.Namespace) -> tuple[Subject, Scope]:
    interface = ("device", "arrays", "tolerance", "strict", "saved", "shape")
    refuse_without_a_target(options, [*interface, *CONVENTIONS, *DIVISORS])
    finite = {"non_finite": (None,)} if options.finite else {}
    if options.depthwise:
        from ...testing.generate.strategies import depthwise_scope  # it imports Hypothesis

        scope = depthwise_scope(options.dtype or convolution.DTYPES, options.max_size, **finite)
        require_gpu()
    else:
        scope = Scope(
            options.dtype or list(FLOATS),
            options.layout or list(LAYOUTS),
            ranks_of_a_norm(options.norm, options.rank or RANKS),
            options.max_size,
            choices=choices_of_a_norm(options.norm, options.num_groups) | finite,
        )
    return Subject(backends=tuple(options.backend or ())), scope


def _yours(options: argparse.Namespace, targets: dict[str, str]) -> tuple[Subject, Scope]:
    if options.backend:
        raise UsageError("--backend picks among nbnorm's own, and not with your functions")
    given = {name: getattr(options, name) for name in (*NORM, *CONVENTIONS, *DIVISORS, "max_size")}
    given |= {f"{name}s": getattr(options, name) for name in ("dtype", "layout", "rank", "shape")}
    scope = scope_of_a_candidate(
        modes_of(list(targets), options.norm),
        non_finite=not options.finite,
        **{name: value for name, value in given.items() if value is not None},
    )
    settings = {
        "device": options.device or "cpu",
        "arrays": options.arrays,
        "tolerance": chosen_tolerance(options.tolerance, options.strict),
        "dtypes": scope.dtypes,
    }
    return Subject(targets, tuple(options.saved or ()), settings), scope
