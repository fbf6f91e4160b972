"""Judges one problem: in the compiler, on the simulator, or on a GPU. Each raises a `Fault`."""

import ast
import re
import signal
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from math import prod
from pathlib import Path
from traceback import walk_tb
from typing import Any

import numpy as np
from greenlet import getcurrent

from ...kernels.gpu.codegen.cubins import OLDEST_ARCH, load_compiler
from ...protocol import require_gpu
from ..arrays.arena import Arena
from .draws import steps_of
from .findings import Fault, Line, TooSlow
from .formulas import bound_for
from .problem import KernelProblem
from .simulator.api import install
from .simulator.memory import Memory, Watch
from .simulator.numbers import caster

SECONDS_A_STEP = 1e-4  # some twenty times what the plain kernels take on the simulator
ONLY_FLOAT32 = " (if it is meant for float32 only, pass --dtype float32)"


class Place(ABC):
    """It is made before the user's file is loaded. That raises BackendError if it is missing."""

    @abstractmethod
    def judge(self, kernel: Any, problem: KernelProblem) -> None: ...


class Compiler(Place):
    """It needs no GPU."""

    def __init__(self) -> None:
        self._compiler = load_compiler()
        cuda = self._compiler.cuda
        jit = cuda.jit

        def lazily(function: Any = None, **options: Any) -> Any:
            """Given a signature, it would load the kernel at once."""
            return jit(function, **options) if hasattr(function, "__code__") else jit(**options)

        cuda.jit = lazily

    def judge(self, kernel: Any, problem: KernelProblem) -> None:
        _require_within(kernel.targetoptions.get("launch_bounds"), kernel, problem)
        typeof, capability = import_module("numba").typeof, divmod(OLDEST_ARCH, 10)
        types = tuple(map(typeof, problem.arguments().values()))
        options = {"device": False, "abi": "numba", "cc": capability}
        try:
            with self._compiler.compiling_for(capability):
                ptx, _ = self._compiler.cuda.compile(kernel.py_func, types, **options)
            self._compiler.assemble(ptx, 255, OLDEST_ARCH, report=False)  # as for shared memory
        except Exception as error:  # Numba raises many kinds
            if "Undefined reference" in str(error):  # a launch links more than the kernel's PTX
                return
            raise _compile_fault(error, problem.dtype, kernel.py_func.__code__) from None


def _compile_fault(error: Exception, dtype: str, code: Any) -> Fault:
    """Numba's message is long, and begins with the cause. The linker's has it second."""
    text = re.sub(r"\x1b\[\d+m|Failed in .*|ERROR_INTERNAL.*|'_ZN\w+' ", "", str(error))
    said = [each.strip() for each in text.splitlines() if each.strip()] or [type(error).__name__]
    cause = " ".join(said[: 2 if said[0].endswith(":") else 1])
    if cause.startswith("Only accept returning of array"):
        cause += "; in place of x.ravel(), use x.flat"
    folder = Path(code.co_filename).parent
    own = [line for line in _lines_being_compiled(error) if Path(line.file).parent == folder]
    own += _first_use(cause, code.co_filename)
    line = own[-1] if own else _first_line(code)
    return Fault("compile", f"for {dtype}, {cause}", line)


def _first_use(cause: str, file: str) -> list[Line]:
    """For a name that is not defined, Numba keeps no line."""
    undefined = re.findall(r"name '(\w+)' is not defined", cause)
    nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    uses = (node for node in nodes if isinstance(node, ast.Name) and node.id in undefined)
    return sorted(Line(file, node.lineno) for node in uses)[:1]


def _lines_being_compiled(error: BaseException | None) -> Iterator[Line]:
    """From the outermost. Numba's message often names none, but its frames hold them."""
    while error:
        for frame, _ in walk_tb(error.__traceback__):
            for name in "self", "inst":
                place: Any = getattr(frame.f_locals.get(name), "loc", None)
                if hasattr(place, "filename"):
                    yield Line(place.filename, place.line)
        error = error.__cause__ or error.__context__


class Simulator(Place):
    def __init__(self, patience: float) -> None:
        self._machine, self._patience = install(), patience
        warnings.simplefilter("ignore", RuntimeWarning)  # a GPU overflows in silence

    def judge(self, kernel: Any, problem: KernelProblem) -> None:
        _require_launchable(kernel, problem, arguments := problem.arguments())
        result, watch = self._run(kernel, problem, arguments, problem.seed)
        try:
            require_right(problem, arguments, result)
        except Fault as fault:
            if watch.undefined and not np.isfinite(result).all():
                fault.detail += f"; {watch.undefined}"
                fault.line = watch.undefined_at
            raise
        if watch.has_atomics:  # otherwise, with no race, the order cannot matter
            require_same(problem, result, self._run(kernel, problem, arguments, -1)[0])

    def _run(
        self, kernel: Any, problem: KernelProblem, arguments: dict[str, Any], seed: int
    ) -> tuple[Any, Watch]:
        signature, watch, cast = problem.signature, Watch(), caster(problem.dtype)
        given = dict(arguments)
        for name in signature.arrays:
            array = arguments[name]
            memory = Memory(name, array.shape, array.dtype, cast, name == signature.written, watch)
            given[name] = memory.filled_with([*map(cast, array.flat)], name in signature.inputs)
        with self._timed(problem):
            self._machine.run(partial(kernel, *given.values()), problem, watch, seed)
        return given[signature.written].values(), watch

    @contextmanager
    def _timed(self, problem: KernelProblem) -> Iterator[None]:
        """By this process's own time, so that a busy machine makes no kernel seem to hang.

        When the time is up, it has hung if one thread has had the second half of it, or if the
        block has passed more barriers than any algorithm would. Otherwise it is only slow.
        """
        machine, at_half_time = self._machine, list[int]()
        seconds = self._patience + SECONDS_A_STEP * steps_of(problem)
        most_barriers = 64 * (problem.shape[1] + 1) + 4 * prod(problem.shape)

        def interrupt(*_: Any) -> None:
            if not at_half_time:
                at_half_time.append(machine.switches)
            elif not getcurrent().parent:  # only a thread's traceback has the user's line
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
            elif [machine.switches] == at_half_time or machine.block.barriers > most_barriers:
                raise Fault("hang", f"it was still running after {seconds:.0f} s")
            else:
                raise TooSlow

        signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds / 2, seconds / 2)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _require_within(launch_bounds: Any, kernel: Any, problem: KernelProblem) -> None:
    most, (_, threads) = np.ravel(launch_bounds or np.inf)[0], problem.launch_size
    if threads > most:
        detail = f"its launch_bounds allow {most} threads; give it such a block in LAUNCHES"
        raise Fault("launch", detail, _first_line(kernel.py_func.__code__))


def _first_line(code: Any) -> Line:
    return Line(code.co_filename, code.co_firstlineno)


def _require_launchable(kernel: Any, problem: KernelProblem, arguments: dict[str, Any]) -> None:
    """By what the simulator's `@cuda.jit` was given."""
    _require_within(kernel.launch_bounds, kernel, problem)

    def fits(kind: Any, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return str(kind).startswith(f"array({value.dtype}, {value.ndim}d, ")
        return str(kind).startswith(
            "float" if isinstance(value, float) else ("float", "int", "uint")
        )

    parse = import_module("numba.core.sigutils").normalize_signature
    declared = [getattr(each, "args", None) or parse(each)[0] for each in kernel.signatures or ()]
    if declared and not any(all(map(fits, kinds, arguments.values())) for kinds in declared):
        wanted = f"3-D and 1-D {problem.dtype} arrays" + ", and a float eps" * ("eps" in arguments)
        advice = ONLY_FLOAT32 * (problem.dtype == "float64")
        detail = f"its signature does not take {wanted}{advice}"
        raise Fault("launch", detail, _first_line(kernel.__code__))


class Gpu(Place):
    on_host = False  # the tests set it, to run this on Numba's simulator

    def __init__(self) -> None:
        if not self.on_host:
            require_gpu()
            load_compiler()
        warnings.filterwarnings("ignore", ".*under-utilization")

    def judge(self, kernel: Any, problem: KernelProblem) -> None:
        arguments = problem.arguments()
        result = self._run(kernel, problem, arguments)
        require_right(problem, arguments, result)
        require_same(problem, result, self._run(kernel, problem, arguments))

    def _run(self, kernel: Any, problem: KernelProblem, arguments: dict[str, Any]) -> Any:
        written = problem.signature.written
        arena = Arena({name: arguments[name] for name in problem.signature.arrays}, self.on_host)
        launch = kernel[problem.blocks, problem.threads, 0, problem.shared_bytes]
        launch(*(arguments | arena.arrays).values())
        import_module("numba.cuda").synchronize()
        results, damage = arena.collect([written])
        if damage:
            _, how = damage
            raise Fault("memory", how)
        return results[written]


def require_right(problem: KernelProblem, arguments: dict[str, Any], result: Any) -> None:
    bound = bound_for(problem.function, arguments, problem.eps, problem.ddof)
    if bound.worst(result) > 1:
        shares = bound.shares(result).reshape(result.shape)
        worst, off = int(shares.argmax()), np.count_nonzero(shares > 1)
        detail = f"{_element(problem, result, worst)} and should be {bound.exact.flat[worst]}"
        if shares.flat[worst] < 1e3:
            detail += f", which is {shares.flat[worst]:.3g} times the error allowed"
        elif problem.dtype == "float64" and shares.flat[worst] < 1e6:
            detail += ", as if it had worked in float32" + ONLY_FLOAT32
        raise Fault("float64", detail + f"; {off} of {result.size} are off" * (result.size > 1))


def require_same(problem: KernelProblem, first: Any, second: Any) -> None:
    if not np.array_equal(first, second, equal_nan=True):
        index = int((first != second).argmax())
        raise Fault("repeat", f"{_element(problem, first, index)}, and then {second.flat[index]!s}")


def _element(problem: KernelProblem, result: Any, index: int) -> str:
    place = list(map(int, np.unravel_index(index, result.shape)))
    return f"{problem.signature.written}{place} is {result.flat[index]!s}"
