"""The plain `@cuda.jit` kernels: in both simulators, compiled, and on a GPU."""

import ast
import inspect
import re
import shutil
import sys
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbnorm
from nbnorm.backends import CpuBackend
from nbnorm.testing import Report, problems
from nbnorm.testing.arrays.transfer import to_device, to_host
from nbnorm.testing.generate.scope import Scope
from nbnorm.testing.generate.strategies import draw_problems
from nbnorm.testing.judges.implementations import Implementation, present
from nbnorm.testing.judges.parity import Parity
from nbnorm.testing.oracle.tolerances import ErrorBound
from nbnorm.testing.plain.formulas import SIGNATURES, TENSORS, bound_for

from ..simulator.plain import PlainMachine, SimulatedPlain
from ..support import ROOT, python, varied
from ..support.darknet_calls import arguments
from ..support.darknet_calls import run as run_tuned

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore:.*under-utilization")]
SOURCE = ROOT / "kernels/plain.py"
PLACES = ["simulator", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "numba"))]


def kernel_of(name):
    from nbnorm.kernels import plain

    return getattr(plain, f"{name}_kernel")


def parameters_of(name):
    return list(inspect.signature(kernel_of(name).py_func).parameters)


def launch(place, name, blocks, threads, arrays, scalars):
    """What the kernel wrote. It must have left its other arguments alone."""
    from numba import cuda

    move = {"simulator": np.copy, "cupy": to_device, "numba": cuda.to_device}[place]
    moved = {each: move(arrays[each]) for each in parameters_of(name) if each in arrays}
    given = [(moved | scalars)[each] for each in parameters_of(name)]
    if place == "simulator":
        PlainMachine(kernel_of(name), blocks, threads, given).run()
    else:
        kernel_of(name)[blocks, threads](*given)
    after = {k: v.copy_to_host() if place == "numba" else to_host(v) for k, v in moved.items()}
    result = after.pop(SIGNATURES[name].written)
    assert all(np.array_equal(array, arrays[each]) for each, array in after.items())
    return result


@pytest.mark.parametrize("name", SIGNATURES)
@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_against_float64_and_the_tuned_function(place, name, data):
    small = place == "simulator"
    batch, filters = data.draw(st.integers(2, 9 if small else 70)), data.draw(st.integers(1, 5))
    shape = batch, filters, data.draw(st.sampled_from([1, 3, 16, 49] + [1024, 3001] * (not small)))
    dtype, offset = data.draw(st.sampled_from(["f4", "f8"])), data.draw(st.sampled_from([0, 1e6]))
    blocks = data.draw(st.sampled_from([1, 2, 3, 7] + [1000] * (not small)))
    threads = 2 ** data.draw(st.integers(0, 6 if small else 10))
    scalars = {"eps": data.draw(st.sampled_from([1e-5, 0.5])), "ddof": data.draw(st.integers(0, 1))}
    arrays = arguments(shape, dtype, dtype, offset, data.draw(st.integers(0, 2**16)))

    bound = bound_for(name, arrays, **scalars)
    result = launch(place, name, blocks, threads, arrays, scalars)
    assert bound.worst(result) <= 1
    options = {each: scalars[each] for each in scalars if each in parameters_of(name)}
    tuned = run_tuned("cpu" if small else "cuda", name, arrays, **options)
    beside = ErrorBound(tuned.astype(float).reshape(bound.exact.shape), 2 * bound.allowed)
    assert beside.worst(result) <= 1


@pytest.mark.parametrize("name", SIGNATURES)
@pytest.mark.parametrize("place", PLACES[:2])
@pytest.mark.parametrize("threads", [1024, 48])
def test_the_largest_block_and_an_odd_one(place, name, threads):
    arrays = arguments((30, 2, 49))
    result = launch(place, name, 1, threads, arrays, {"eps": 1e-5, "ddof": 1})
    assert bound_for(name, arrays).worst(result) <= 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # its threads meet NaN and overflow
def test_in_a_row_beside_the_cpu():
    judge = Parity(
        [Implementation(CpuBackend()), Implementation(SimulatedPlain(), may_refuse=True)]
    )
    report = Report(seed=0)
    unfused = Scope(max_size=60, choices={"activation": (None,), "residual": (False,)})
    for problem in islice(draw_problems(unfused, 0), settings().max_examples // 3):
        report.add(judge(problem))
    assert report.findings == []
    assert {"y", "dx", "dweight"} <= report.accuracy["plain", "float32"].worst.keys()


@pytest.mark.cudnn
@given(problems())
def test_in_a_row_beside_cudnn(problem):
    assert Parity(present(["cudnn", "plain"])[0])(problem).findings == []


@pytest.mark.gpu
def test_past_two_to_the_31_elements(cupy):
    x, per_filter = cupy.zeros((1, 2, 2**30 + 1024), "f4"), cupy.asarray([1, 2], "f4")
    x[0, 1, -1] = 2**20
    kernel_of("add_bias")[4096, 256](x, per_filter)
    assert [x[0, 0, 0].get(), *x[0, 1, -2:].get()] == [1, 2, 2**20 + 2]
    kernel_of("fast_mean")[2, 1024](x, per_filter)
    np.testing.assert_allclose(per_filter.get(), [1, 2 + 2**20 / x.shape[2]], rtol=1e-6)
    del x
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("name", SIGNATURES)
def test_it_compiles_for_any_block_with_no_atomics(name):
    from numba import cuda, types

    from nbnorm.kernels.gpu.codegen.compiler import compiling_for

    kinds = dict.fromkeys(TENSORS, types.float32[:, :, ::1]) | {"eps": types.float64}
    kinds |= {"ddof": types.int64}
    signature = tuple(kinds.get(each, types.float32[::1]) for each in parameters_of(name))
    bounds = kernel_of(name).targetoptions["launch_bounds"]
    with compiling_for((7, 5)):
        options = {"device": False, "abi": "numba", "cc": (7, 5), "launch_bounds": bounds}
        ptx, _ = cuda.compile(kernel_of(name).py_func, signature, **options)
    assert ".maxntid 1024" in ptx
    assert not re.search(r"\b(atom|red)\.", ptx)


def test_the_fuzzer_knows_the_arguments():
    for name, signature in SIGNATURES.items():
        assert parameters_of(name) == list(signature.parameters)


def test_the_tuned_functions_take_the_arrays_of_numbas_simulator():
    source = """
import numpy as np
from numba import cuda
from nbnorm.kernels import add_bias, fast_mean
x = cuda.to_device(np.arange(4.0).reshape(2, 2))
add_bias(x, cuda.to_device(-fast_mean(x)))
print(*x.copy_to_host().flat)
"""
    done = python("-c", source, NUMBA_ENABLE_CUDASIM=1)
    assert done.stdout.split() == ["-1.0", "-1.0", "1.0", "1.0"], done.stderr


ALONE = """
import numpy as np
vars(np).pop("row_stack", None)  # as in NumPy 2.5
from numba import cuda
from plain import fast_mean_kernel, normalize_kernel
x, mean = cuda.to_device(np.arange(12.0).reshape(2, 2, 3)), cuda.device_array(2)
fast_mean_kernel[3, 4](x, mean)
normalize_kernel[3, 4](x, mean, cuda.to_device(np.full(2, 4.0)), 0.0)
print(*mean.copy_to_host(), x.copy_to_host()[1, 1, 2], hasattr(np, "row_stack"))
"""


@pytest.mark.parametrize("simulated", [1, pytest.param(0, marks=pytest.mark.gpu)])
def test_the_file_works_alone(tmp_path, simulated):
    for node in ast.walk(ast.parse(SOURCE.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name)
            assert module in {"numba", "numpy", *sys.stdlib_module_names}
    shutil.copy(SOURCE, tmp_path)
    done = python("-c", ALONE, cwd=tmp_path, NUMBA_ENABLE_CUDASIM=simulated)
    assert done.stdout.split() == ["4.0", "7.0", "2.0", "False"], done.stderr


def test_the_back_end_under_numbas_simulator():
    command = "-m nbnorm check --shape 4,2,3 --layout nchw -v"
    done = python(*command.split(), NUMBA_ENABLE_CUDASIM=1)
    assert done.returncode == 0, done.stderr
    assert re.search(r"NCHW +plain", done.stdout)


def test_the_back_end_refuses_host_arrays():
    with pytest.raises(nbnorm.BackendError, match="plain back end cannot run this: it takes GPU"):
        nbnorm.batch_norm(varied((4, 2, 3)), backend="plain")
