"""Memory stays flat over many calls, and grows in proportion to the tensor."""

import ast
import re
import sys

import numpy as np
import pytest

import nbnorm
from nbnorm.kernels.pipeline.runner import MOST_PLANS, PlanCache
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device

from ..support import ROOT, python
from ..support.allocations import before_each_allocation

GPU, CUDNN = pytest.mark.gpu, pytest.mark.cudnn
BOUNDED_BY = {  # what has no size of its own to stop at, and why it stops
    "kernels/tensor/borrowed.py _IN_USE": "the work that is queued",
    "kernels/cpu/codegen/compiler.py compiled": "the CPU's variants",
    "kernels/cpu/codegen/compiler.py _HELPERS": "the CPU's variants",
    "kernels/gpu/codegen/compiler.py _HELPERS": "the GPU's variants and architectures",
    "kernels/cpu/threads/pool.py _ENTRIES": "the CPU's variants",
    "kernels/cpu/threads/pool.py _WORKERS": "the one count of threads",
    "kernels/tensor/capture.py _HELD": "the graphs that are alive",
    "kernels/gpu/runtime/launcher.py _functions": "the GPU's variants",
    "kernels/gpu/runtime/launcher.py gpu": "the devices",
    "kernels/gpu/codegen/ptx.py _INTRINSICS": "the intrinsics in that file",
    "kernels/gpu/codegen/ptx.py build_intrinsics": "dtypes, widths and architectures",
    "kernels/pipeline/runner.py plans": "MOST_PLANS",
    "kernels/jit/specialize.py _helpers": "the functions of one kernel",
    "kernels/jit/cache.py announce_compilation": "the processor and the architectures of the GPUs",
    "kernels/jit/toolchain.py _library": "the two libraries of the compiler",
    "nbnorm/cudnn/batch_norm/calls.py elementwise": "the snippets in that file",
    "nbnorm/cudnn/batch_norm/calls.py reserve": "the arrays that one call leaves",
    "nbnorm/cudnn/graph/autotune.py plans": "MOST_REMEMBERED",
    "kernels/tensor/driver.py primary_context": "the devices",
    "nbnorm/torch/compiler/patch.py _PATCHES": "the patches that the program has not undone",
    "nbnorm/torch/fusion/forward.py fused": "the layers of one module",
    "nbnorm/torch/classes.py _derived": "the program's subclasses of torch's layers",
    "nbnorm/torch/fusion/guards.py _conditions": "the nodes of one trace",
    "nbnorm/torch/fusion/guards.py _objects": "what one forward reads",
    "nbnorm/torch/ops/workspaces.py workspaces_of": "the devices",
}
UNBOUNDED_DECORATOR = re.compile(r"(functools\.)?(cache|remember|lru_cache\((maxsize=)?None\))")
EMPTY_TABLE = re.compile(r"\{\}|set\(\)|[\w.]*[dD]ict(ionary)?\(\w*\)")


def open_ended_stores(tree):
    """Memoised functions with arguments, and what starts empty in a module or an object."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.unparse(node.args):
            if any(UNBOUNDED_DECORATOR.fullmatch(ast.unparse(d)) for d in node.decorator_list):
                yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            value, in_module = ast.unparse(node.value), node in tree.body
            if in_module and (EMPTY_TABLE.fullmatch(value) or value == "[]"):
                yield ast.unparse(target)
            elif isinstance(target, ast.Attribute) and EMPTY_TABLE.fullmatch(value):
                yield target.attr


def test_every_cache_is_bounded_or_keyed_by_a_finite_set():
    """A new one needs `lru_cache` with a size, or its reason in `BOUNDED_BY`."""
    found = {
        f"{path.relative_to(ROOT).as_posix()} {name}"
        for path in [*ROOT.glob("kernels/**/*.py"), *ROOT.glob("nbnorm/**/*.py")]
        if not {"cli", "testing"} & {*path.relative_to(ROOT).parts}  # no user's call runs those
        for name in open_ended_stores(ast.parse(path.read_text()))
    }
    assert found == set(BOUNDED_BY)


def test_the_oldest_plans_are_forgotten():
    cache = PlanCache()
    for key in range(3 * MOST_PLANS):
        cache.add(key, "a plan")
    assert list(cache.plans) == list(range(2 * MOST_PLANS, 3 * MOST_PLANS))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("subject", "where", "calls"),
    [
        ("auto", "cpu", 13_000),
        pytest.param("auto", "cuda", 100_000, marks=GPU),
        pytest.param("groups", "cuda", 100_000, marks=GPU),
        pytest.param("steps", "cuda", 40_000, marks=GPU),
        pytest.param("torch", "cuda", 40_000, marks=GPU),
        pytest.param("cudnn", "cuda", 36_000, marks=CUDNN),
    ],
)
def test_ever_changing_shapes_leave_memory_flat(subject, where, calls):
    if subject == "torch":
        pytest.importorskip("torch")
    done = python("-m", "tests.stress.endurance", subject, where, calls)
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("backend", "batch"),
    [("cpu", 2), pytest.param("cuda", 32, marks=GPU), pytest.param("cudnn", 32, marks=CUDNN)],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_tensor_takes_ten_times_the_memory(backend, batch, layout):
    def tensors_allocated(samples):
        x, weight = np.zeros((samples, 64, 56, 56), np.float32), np.ones(64, np.float32)
        x, asked = LAYOUTS[layout](x), []
        if backend != "cpu":
            x, weight = to_device(x), to_device(weight)
        with before_each_allocation("cpu" if backend == "cpu" else "cuda", asked.append):
            _, saved = nbnorm.batch_norm(x, weight, weight, backend=backend)
            nbnorm.batch_norm_backward(x, saved)
        return sum(asked) / x.nbytes

    usual, tenfold = tensors_allocated(batch), tensors_allocated(10 * batch)
    assert 2 < tenfold <= 1.01 * usual
    assert backend == "cudnn" or usual < 2.1  # y, dx and little else
