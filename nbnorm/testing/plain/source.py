"""Loads a user's file, and finds the plain kernels in it."""

import ast
import inspect
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any

import numpy as np

from .findings import Line
from .formulas import SIGNATURES
from .problem import KernelProblem, extents
from .simulator.numbers import Retyping

PARAMETERS = {f"{name}_kernel": signature.parameters for name, signature in SIGNATURES.items()}
MOST_THREADS, DEEPEST_BLOCK, MOST_SHARED_BYTES = 1024, 64, 48 * 1024  # that Numba can launch


class UnusableFile(ValueError):
    """Its message is for the user."""


class KernelFile:
    """`kernels` has the file's dispatchers, by name."""

    def __init__(self, path: str, only: Sequence[str] = (), simulated: bool = False) -> None:
        self.path, self.name = Path(path).resolve(), path
        members = self._run(simulated)
        if absent := [name for name in only if name not in members]:
            raise UnusableFile(f"{path} has no {absent[0]}")
        names = [name for name in PARAMETERS if name in members and name in (only or PARAMETERS)]
        if not names:
            raise UnusableFile(f"{path} has none of the plain kernels. {_expected(*PARAMETERS)}")
        self.kernels = {name: self._checked(name, members[name]) for name in names}
        self._launches = members.get("LAUNCHES", {})
        if not (isinstance(self._launches, dict) and self._launches.keys() <= PARAMETERS.keys()):
            raise UnusableFile(
                f"LAUNCHES in {path} must be a dict whose keys are some of {', '.join(PARAMETERS)}"
            )

    def launched(self, problem: KernelProblem) -> KernelProblem:
        """With as much of its launch as `LAUNCHES` fixes."""
        launch = self._launches.get(problem.kernel, (None, None))
        entry = f"LAUNCHES[{problem.kernel!r}] in {self.name}"
        try:
            launch = launch(*problem.shape) if callable(launch) else launch
        except Exception as error:
            raise UnusableFile(f"{entry} raised for {problem.shape}: {error!r}") from error
        if not _is_a_launch(launch):
            raise UnusableFile(
                f"{entry} must be (blocks, threads) or (blocks, threads, shared_bytes), or a "
                f"function of (batch, filters, spatial) that returns one; got {launch!r}"
            )
        given = zip(("blocks", "threads", "shared_bytes"), launch, strict=False)
        fixed = {name: _plain(value) for name, value in given if value is not None}
        problem = replace(problem, **fixed)
        too_many = (
            problem.launch_size[1] > MOST_THREADS or extents(problem.threads)[2] > DEEPEST_BLOCK
        )
        if too_many or problem.shared_bytes > MOST_SHARED_BYTES:
            raise UnusableFile(
                f"{entry} gives {launch!r}, but a block has at most {MOST_THREADS} threads, "
                f"{DEEPEST_BLOCK} of them along z, and {MOST_SHARED_BYTES} bytes of shared memory"
            )
        return problem

    def line_of(self, error: BaseException) -> Line | None:
        """The innermost in this file, or in one beside it."""
        frames = walk_tb(error.__traceback__)
        lines = [Line(frame.f_code.co_filename, number) for frame, number in frames]
        own = [line for line in lines if Path(line.file).parent == self.path.parent]
        return own[-1] if own else None

    def _run(self, simulated: bool) -> dict[str, Any]:
        """Unlike an import, this never takes bytecode from before an edit in the same second."""
        module = sys.modules["_own_kernels"] = ModuleType("_own_kernels")
        module.__file__ = str(self.path)
        sys.path.insert(0, str(self.path.parent))
        try:
            source = self.path.read_bytes()
        except OSError as error:
            raise UnusableFile(f"cannot read {self.name}: {error.strerror}") from error
        try:
            tree = ast.parse(source, self.path)
            if simulated:
                tree = Retyping().visit(tree)
                vars(module).update(Retyping.NAMES)
            exec(compile(tree, self.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            line = self.line_of(error)
            where = f"\n  {line}: {line.source}" if line else ""
            if line and re.search(r"\]\(|cuda\.(to_device|device_array)", line.source):
                where += '\nPut launches of your own under `if __name__ == "__main__":`.'
            cause = f"{type(error).__name__}: {error}"
            raise UnusableFile(f"cannot load {self.name}: {cause}{where}") from error
        return vars(module)

    def _checked(self, name: str, kernel: Any) -> Any:
        if not hasattr(kernel, "py_func"):
            raise UnusableFile(f"{name} in {self.name} must be decorated with @cuda.jit")
        given, wanted = list(inspect.signature(kernel.py_func).parameters), PARAMETERS[name]
        # An argument may have another name, but not that of another argument.
        swapped = any(a != b and a in wanted for a, b in zip(given, wanted, strict=False))
        if swapped or len(given) != len(wanted):
            raise UnusableFile(f"{self.name} has {name}({', '.join(given)}). {_expected(name)}")
        return kernel


def other_kernels(path: str) -> list[str]:
    """Those that are named like a kernel, but not like any of the ten. One may be misspelt."""
    defined = re.findall(r"^def (\w*kernel\w*)", Path(path).read_text("latin-1"), re.MULTILINE)
    return [name for name in defined if name not in PARAMETERS]


def _expected(*names: str) -> str:
    return "\n  ".join(["Expected:", *(f"{name}({', '.join(PARAMETERS[name])})" for name in names)])


def _plain(extent: Any) -> Any:
    return tuple(map(int, extent)) if isinstance(extent, tuple) else int(extent)


def _is_a_launch(launch: Any) -> bool:
    def is_an_extent(extent: Any) -> bool:
        parts = extent if isinstance(extent, tuple) else (extent,)
        return 0 < len(parts) <= 3 and all(
            isinstance(part, int | np.integer) and part > 0 for part in parts
        )

    if not (isinstance(launch, tuple | list) and len(launch) in (2, 3)):
        return False
    blocks, threads, *shared_bytes = launch
    sized = all(isinstance(size, int | np.integer) and size >= 0 for size in shared_bytes)
    return sized and all(each is None or is_an_extent(each) for each in (blocks, threads))
