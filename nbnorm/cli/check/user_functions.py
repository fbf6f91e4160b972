"""The row of `nbnorm check` for the user's own functions."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import numpy as np

from ...testing.arrays.libraries import converter
from ...testing.arrays.transfer import to_device
from ...testing.judges.candidate import (
    as_results,
    called,
    chosen_tolerance,
    inputs_of,
    reason_to_skip,
)
from ...testing.judges.functions import Functions
from ...testing.oracle.cases import Case, Results
from ...testing.problem import Problem
from ..arguments import load
from ..terminal import UsageError
from .grading import grade
from .report import USERS_BACKEND, Row
from .timing import floor_microseconds, microseconds_by_the_clock


class UserFunctions:
    def __init__(self, options: argparse.Namespace, dtypes: list[str]) -> None:
        targets = {"forward": options.forward, "backward": options.backward}
        with redirect_stdout(sys.stderr):  # what they print must not get into the JSON
            self._functions = Functions({role: t and load(t) for role, t in targets.items()})
        self._device, self._norm = options.device or "cpu", options.norm
        self._tolerance = chosen_tolerance(options.tolerance, False)
        try:
            self._convert = converter(options.arrays, self._device, dtypes)
        except (ImportError, ValueError) as error:
            raise UsageError(f"--arrays {options.arrays}: {error}") from error

    def row(self, case: Case, layout: str) -> Row:
        row = Row(case.x.shape, case.x.dtype.name, layout, USERS_BACKEND)
        results: Results = {}
        try:
            with redirect_stdout(sys.stderr):
                self._run(case, row, results)
        except (Exception, SystemExit) as error:
            reason = reason_to_skip(error)
            row.status = "refused" if reason else "wrong"
            row.reason = reason or f"{type(error).__name__}: {error}"
        if not results:
            return row
        judged = case if "dx" in results else replace(case, dy=None)
        row.take(grade(judged, results, self._tolerance), "wrong")
        row.floor_us = floor_microseconds(case.x, self._device == "cpu")
        return row

    def _run(self, case: Case, row: Row, results: Results) -> None:
        """It adds to `results` as it goes, so that a forward counts though its backward raises."""
        problem = Problem(case.x.shape, norm=self._norm, num_groups=case.num_groups or 1)
        values, on_host = inputs_of(problem, case), self._device == "cpu"
        move = partial(np.array, order="K") if on_host else to_device
        for call in self._functions.calls(problem):
            given = [values[name] for name in call.inputs]
            given = [self._convert(move(a)) if isinstance(a, np.ndarray) else a for a in given]
            returned = called(call, given)
            results |= as_results(returned, call.outputs, case, self._device)
            time = microseconds_by_the_clock(partial(call.function, *given), on_host)
            setattr(row, f"{call.name}_us", time)
