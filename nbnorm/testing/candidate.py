"""Judges someone else's batch norm, given as plain functions."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..kernels.dtypes import FLOATS
from ..protocol import require_gpu
from .arena import Arena
from .cases import Case, Results
from .diagnosis import diagnose
from .findings import Script, Verdict, is_partly_judged
from .problem import Problem
from .rounding import Standard, Tolerance
from .transfer import context_is_lost, to_host

Function = Callable[..., Any]


class Role(NamedTuple):
    training: bool
    arrays: tuple[str, ...]
    scalar: str
    outputs: tuple[str, ...]


RUNNING = ("running_mean", "running_var")
ROLES = {
    "forward": Role(True, ("x", "weight", "bias"), "eps", ("y",)),
    "backward": Role(True, ("dy", "x", "weight"), "eps", ("dx", "dweight", "dbias")),
    "inference": Role(False, ("x", "weight", "bias", *RUNNING), "eps", ("y",)),
    "update": Role(True, ("x", *RUNNING), "momentum", RUNNING),
}


class Candidate:
    """A `Judge`. `announce` hears of each call before it is made, in case it never returns."""

    def __init__(
        self,
        functions: dict[str, Function | None],
        device: str,
        strict: bool,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._functions: dict[str, Function] = {}
        for role, function in functions.items():
            if callable(function):
                self._functions[role] = function
            elif function is not None or role == "forward":
                raise TypeError(f"{role} must be a function, got {type(function).__name__}")
        if device not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', got {device!r}")
        if device == "cuda":
            require_gpu()
        self._device, self._announce = device, announce
        self._tolerance: Tolerance = "strict" if strict else "two_pass"

    def __call__(self, problem: Problem) -> Verdict:
        verdict, standard = Verdict(problem), Standard(problem.case())
        for name in self._functions:
            if ROLES[name].training == problem.training and not verdict.fatal:
                self._announce(name)
                verdict.checks.append(name)
                results = self._results(name, standard.case, verdict)
                if results is not None:
                    self._judge(name, standard, results, verdict)
        return verdict

    def script(self, homes: dict[str, str] | None = None) -> Script:
        """`homes` says where the functions are, as module:name, if they cannot say themselves."""
        imports = []
        for role, function in self._functions.items():
            module, _, name = (homes[role] if homes else _home(function)).partition(":")
            if not module:
                imports.append(f"# Define {role} here: it cannot be imported.")
            elif "." in name:
                imports += [f"import {module}", f"{role} = {module}.{name}"]
            else:
                imports.append(f"from {module} import {name}" + f" as {role}" * (name != role))
        arguments = [f"{role}={role}" for role in self._functions]
        arguments += [f"device={self._device!r}"] * (self._device != "cpu")
        arguments += ["strict=True"] * (self._tolerance == "strict")
        return Script(tuple(imports), tuple(arguments))

    def _results(self, name: str, case: Case, verdict: Verdict) -> Results | None:
        role = ROLES[name]
        arena = Arena({array: getattr(case, array) for array in role.arrays}, self._device == "cpu")
        try:
            returned = self._functions[name](*arena.arrays.values(), case.options[role.scalar])
            results = _as_results(returned, role.outputs, case)
            _, trespass = arena.collect(set(role.outputs) & set(role.arrays))
        except _Malformed as error:
            verdict.add(name, "interface", "", str(error))
            return None
        except Exception as error:
            verdict.add_error(name, "it", error)
            verdict.fatal = self._device == "cuda" and context_is_lost()
            return None
        if trespass:
            verdict.add(name, "memory", *trespass)
        return results

    def _judge(self, name: str, standard: Standard, results: Results, verdict: Verdict) -> None:
        bounds = standard.bounds(self._tolerance)
        verdict.record_accuracy(name, standard.bounds("strict"), results)
        if is_partly_judged(bounds):
            verdict.ill_conditioned.append(name)
        if not verdict.compare(name, "float64", bounds, results):
            found = verdict.findings[-1]
            causes = diagnose(standard, self._tolerance, found.output, results[found.output])
            verdict.findings[-1] = replace(found, causes=causes)


class _Malformed(Exception):
    """A function returned something other than its outputs."""


def _as_results(returned: Any, names: Sequence[str], case: Case) -> Results:
    values = [returned] if len(names) == 1 else returned
    if not isinstance(values, tuple | list) or len(values) != len(names):
        got = type(values).__name__
        got += f" of {len(values)}" if isinstance(values, tuple | list) else ""
        raise _Malformed(f"it must return ({', '.join(names)}), got {got}")
    return {name: _result(name, value, case) for name, value in zip(names, values, strict=True)}


def _result(name: str, value: Any, case: Case) -> Any:
    array, is_tensor = _on_host(name, value), name in ("y", "dx")
    model = case.x if is_tensor else case.weight
    if array.shape != model.shape and (is_tensor or array.size != model.size):
        raise _Malformed(f"{name} must have shape {model.shape}, got {array.shape}")
    if array.dtype.name not in FLOATS:
        raise _Malformed(f"{name} must hold floats, got {array.dtype}")
    # A result is allowed its own last place, so a coarser dtype would buy it a looser tolerance.
    dtype = array.dtype if array.dtype == case.x.dtype else model.dtype
    with np.errstate(over="ignore"):
        return array.astype(dtype).reshape(model.shape)


def _on_host(name: str, value: Any) -> Any:
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        return value
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        dtype = FLOATS.get(str(tensor.dtype).removeprefix("torch."))
        if dtype and not dtype.in_numpy:
            return tensor.float().numpy().astype(dtype.numpy)
        return tensor.numpy()
    if cupy and (isinstance(value, cupy.ndarray) or hasattr(value, "__cuda_array_interface__")):
        cupy.cuda.runtime.deviceSynchronize()  # it may have been written on any stream
        return to_host(value if isinstance(value, cupy.ndarray) else cupy.asarray(value))
    raise _Malformed(f"{name} must be an array, got {type(value).__name__}")


def _home(function: Function) -> str:
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    found = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if found else ""
