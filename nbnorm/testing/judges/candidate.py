"""Judges someone else's norm."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ...kernels import checks
from ...kernels.dtypes import FLOATS
from ...kernels.tensor.array import import_cupy
from ..arrays.arena import Arena
from ..arrays.libraries import as_numpy, converter
from ..arrays.transfer import context_is_lost
from ..findings import Announce, Script, Verdict
from ..oracle.bounds import TOLERANCES, CaseBounds, Tolerance
from ..oracle.cases import RUNNING_STATE, Case, Results
from ..problem import Problem
from ..reference import share_of_the_batch
from .diagnosis import diagnose
from .functions import Call


class Subject(Protocol):
    def calls(self, problem: Problem) -> list[Call]: ...

    def script(self) -> Script: ...


class Malformed(Exception):
    """A function does not take its inputs, or returned something other than its outputs."""


class Candidate:
    """A `Judge` of a subject's calls."""

    def __init__(
        self,
        subject: Subject,
        device: str,
        arrays: str | None,
        tolerance: Tolerance,
        dtypes: Sequence[str],
        announce: Announce = lambda _: None,
    ) -> None:
        self._convert = converter(arrays, device, dtypes)
        self._subject, self._device, self._arrays = subject, device, arrays
        self._tolerance, self._announce = tolerance, announce

    def __call__(self, problem: Problem) -> Verdict:
        verdict, case, calls = Verdict(problem), problem.case(), self._subject.calls(problem)
        has_backward = any("dy" in call.inputs for call in calls)
        case_bounds = CaseBounds(case if has_backward else replace(case, dy=None))
        rounds = [inputs_of(problem, each) for each in (problem.earlier_case(), case) if each]
        for call in calls:
            if verdict.fatal or set(call.inputs) - rounds[-1].keys():
                continue  # the forward gave no statistics for it
            verdict.tried.append(call.name)
            self._announce(verdict)
            # A NaN that we put in is no cause for NumPy to warn.
            with np.errstate(invalid="ignore" if problem.non_finite else None):
                results = self._results(call, rounds, case, verdict)
            if results is not None:
                verdict.checks.append(call.name)
                self._judge(call.name, case_bounds, results, verdict)
        return verdict

    def script(self) -> Script:
        imports, arguments = self._subject.script()
        options = {"device": self._device, "arrays": self._arrays, "tolerance": self._tolerance}
        defaults = "cpu", None, "two_pass"
        given = (f"{name}={value!r}" for name, value in options.items() if value not in defaults)
        return Script(imports, (*arguments, *given))

    def _results(
        self, call: Call, rounds: list[dict[str, Any]], case: Case, verdict: Verdict
    ) -> Results | None:
        """Those of the last round. Each round has other values in the same memory."""
        arrays = {n: a for n in call.inputs if isinstance(a := rounds[-1][n], np.ndarray)}
        arena = Arena(arrays, self._device == "cpu")
        try:
            for values in rounds:
                if len(rounds) > 1:
                    arena.refill(values)
                given = values | {name: self._convert(a) for name, a in arena.arrays.items()}
                returned = called(call, [given[name] for name in call.inputs])
                results = as_results(returned, call.outputs, case, self._device)
                values |= {name: a.copy() for name, a in results.items() if name not in values}
            _, trespass = arena.collect(set(call.outputs) & set(arrays))
        except Malformed as error:
            verdict.add(call.name, "interface", "", str(error))
            return None
        except Exception as error:
            verdict.fatal = self._device == "cuda" and context_is_lost()
            reason = reason_to_skip(error)
            if verdict.problem.non_finite:  # to refuse one is not to swallow it
                reason = reason or f"{type(error).__name__}, given a NaN or an infinity"
            if reason and not verdict.fatal:
                verdict.refusals[call.name] = reason
            else:
                verdict.add_error(call.name, "it", error)
            return None
        if trespass:
            verdict.add(call.name, "memory", *trespass)
        return results

    def _judge(
        self, name: str, case_bounds: CaseBounds, results: Results, verdict: Verdict
    ) -> None:
        if not verdict.judge(name, case_bounds, self._tolerance, results):
            found = verdict.findings[-1]
            causes = diagnose(case_bounds, self._tolerance, found, results[found.output])
            verdict.findings[-1] = replace(found, causes=causes)


def chosen_tolerance(tolerance: str | None, strict: bool) -> Tolerance:
    if tolerance is None:
        return "strict" if strict else "two_pass"
    checks.one_of(tolerance, "tolerance", ("strict",) if strict else TOLERANCES)
    return next(each for each in TOLERANCES if each == tolerance)


def called(call: Call, arguments: list[Any]) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `(assume|reject)` outside a property-based")
            return call.function(*arguments)
    except TypeError as error:
        if not _takes(call.function, arguments):
            raise Malformed(f"it must take ({', '.join(call.inputs)}): {error}") from error
        raise


def reason_to_skip(error: BaseException) -> str | None:
    if type(error).__name__ == "UnsatisfiedAssumption":  # `nbnorm check` imports no Hypothesis
        return "an assumption failed"
    if isinstance(error, NotImplementedError):
        return str(error).partition("\n")[0] or "not implemented"
    return None


def as_results(returned: Any, names: Sequence[str], case: Case, device: str) -> Results:
    values = [returned] if len(names) == 1 else returned
    if not isinstance(values, tuple | list) or len(values) != len(names):
        got = type(values).__name__
        got += f" of {len(values)}" if isinstance(values, tuple | list) else ""
        raise Malformed(f"it must return ({', '.join(names)}), got {got}")
    if device == "cuda":
        import_cupy().cuda.runtime.deviceSynchronize()  # they may be written on any stream
    return {name: _result(name, a, case) for name, a in zip(names, values, strict=True)}


def inputs_of(problem: Problem, case: Case) -> dict[str, Any]:
    """All that a call may be given."""
    momentum = share_of_the_batch(problem.momentum, case.num_batches_tracked)
    return vars(case) | {"eps": problem.eps, "momentum": momentum, "num_groups": problem.num_groups}


def _result(name: str, value: Any, case: Case) -> Any:
    array, shape = as_numpy(value), _shape_of(name, case)
    if array is None:
        hint = "; saved= names the statistics that follow it" * isinstance(value, tuple | list)
        raise Malformed(
            f"{name} must be an array, got {type(value).__name__}{hint * (name == 'y')}"
        )
    if array.shape != shape and (name in ("y", "dx") or array.size != np.prod(shape)):
        raise Malformed(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype.name not in FLOATS:
        raise Malformed(f"{name} must hold floats, got {array.dtype}")
    # A result is allowed its own last place, so a coarser dtype would buy it a looser tolerance.
    keeps = name in ("y", "dx") or array.dtype == case.x.dtype
    dtype = case.x.dtype if keeps else FLOATS[case.x.dtype.name].acc.numpy
    with np.errstate(over="ignore"):
        return array.astype(dtype).reshape(shape)


def _shape_of(name: str, case: Case) -> tuple[int, ...]:
    if name in ("y", "dx"):
        return case.x.shape
    if name in RUNNING_STATE:
        return getattr(case, name).shape
    if case.num_groups and name not in ("dweight", "dbias"):
        return len(case.x), case.num_groups
    return case.x.shape[1:2] if case.weight is None else case.weight.shape


def _takes(function: Callable[..., Any], arguments: list[Any]) -> bool:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*arguments)  # or a module's
    except TypeError:
        return False
    except ValueError:  # it has no signature to go by
        pass
    return True
