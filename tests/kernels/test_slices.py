"""The GPU kernels take slices of channels as they lie, and transpose a tensor in another layout."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

import nbnorm
from nbnorm.backends import CudaBackend
from nbnorm.kernels.dtypes import FLOAT16
from nbnorm.kernels.gpu.staging import is_usable_slice
from nbnorm.kernels.tensor.array import Array, as_array
from nbnorm.kernels.tensor.context import ExecutionContext
from nbnorm.kernels.tensor.layout import gap_in, reduction_view, tensor_layout
from nbnorm.testing.arrays.transfer import LAYOUTS, stored_like, to_device, to_host
from nbnorm.testing.judges.guard_bands import run_between_guard_bands
from nbnorm.testing.oracle.cases import Case

from ..simulator import Simulator, standing_in
from ..support import DTYPES, assert_same_bits, assert_within_tolerance, combinations, varied
from ..support.plans import FORCED, SLICE_PLANS
from ..support.slices import sliced
from ..support.sync_cases import joint_backward, joint_forward

FUSIONS = {
    "plain": {},
    "silu": {"activation": "silu"},
    "add relu": {"activation": "relu", "residual": True},
}


@pytest.fixture(params=[Simulator, pytest.param(CudaBackend, marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def copies(monkeypatch, no_plans):
    """Those that NumPy or CuPy makes."""
    made, copy = [], ExecutionContext.copy
    monkeypatch.setattr(ExecutionContext, "copy", lambda *args: (made.append(args), copy(*args))[1])
    return made


def checked(case, backend, out="given"):
    """The results. The gaps hold NaN, and must keep it."""
    run = run_between_guard_bands(case, out, backend, backend)
    assert (run.refusal, run.trespass) == (None, None)
    assert_within_tolerance(case, run.results)
    return run.results


def put(backend, array):
    return array if backend.on_host else to_device(array)


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(("plan", "dtype"), combinations(list(SLICE_PLANS), DTYPES))
def test_every_kernel_takes_slices(backend, copies, plan, dtype, fusion):
    policy, shape, groups, layout = SLICE_PLANS[plan]
    case = Case.around(LAYOUTS[layout](varied(shape, dtype)), num_groups=groups, **FUSIONS[fusion])
    checked(sliced(case, layout), chosen := backend(policy))
    assert copies == []
    if backend is Simulator and not (dtype == "float64" and plan.startswith("nchw_persistent")):
        first = chosen.launches[0].variant
        assert first.kernel.name.startswith(plan.split()[0])
        assert plan.split()[1].startswith(first.access)


@pytest.mark.parametrize("name", ["x", "dy", "residual"])
@pytest.mark.parametrize(("layout", "training"), combinations(list(LAYOUTS), [True, False, True]))
def test_one_slice_among_dense_tensors(backend, copies, name, layout, training):
    x = LAYOUTS[layout](varied((5, 16, 6, 8), "float16"))
    case = Case.around(x, training=training, **FUSIONS["add relu"])
    checked(sliced(case, layout, [name]), backend(FORCED), out="new")
    assert copies == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dx_may_overwrite_a_slice(backend, copies, layout):
    case = Case.around(LAYOUTS[layout](varied((5, 8, 8, 8))))
    checked(sliced(case, layout), backend(FORCED), out="in_place")
    assert copies == []


def test_one_half_of_a_tensor_is_normalized_into_the_other(backend, copies):
    values, chosen = varied((6, 5, 32), "float16"), backend(FORCED)
    whole = put(chosen, values.copy())
    expected, _ = nbnorm.batch_norm(whole[..., :16].copy(), channel_axis=-1, backend=chosen)
    nbnorm.batch_norm(whole[..., :16], channel_axis=-1, out=whole[..., 16:], backend=chosen)
    assert (to_host(whole) == np.concatenate([values[..., :16], to_host(expected)], -1)).all()
    assert copies == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_synchronised_norm_takes_slices(backend, copies, layout):
    def results(case):
        x, dy, residual = (put(chosen, each) for each in (case.x, case.dy, case.residual))
        y, saved = joint_forward(x, None, None, residual=residual, activation="relu")
        gradients = joint_backward(dy, saved)
        return {"y": to_host(y), **{name: to_host(gradients[name]) for name in ("dx", "dresidual")}}

    case = Case.around(LAYOUTS[layout](varied((4, 8, 6, 6))), residual=True)
    with standing_in(chosen := backend(FORCED)):
        assert_same_bits(results(sliced(case, layout)), results(case))
    assert copies == []


def test_a_slice_whose_rows_are_not_whole_vectors_is_copied(backend, copies):
    case = Case.around(LAYOUTS["nhwc"](varied((4, 6, 5, 5), "float16")))
    checked(sliced(case, "nhwc", ["dy"]), backend(FORCED))
    assert len(copies) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ours", "other"), list(permutations(LAYOUTS)))
@pytest.mark.parametrize("shape", [(3, 40, 6, 12), (1, 72, 2, 4)])
def test_another_layout_is_transposed_by_our_kernel(backend, copies, shape, ours, other, dtype):
    case = Case.around(LAYOUTS[ours](varied(shape, dtype)), residual=True)
    crossed = replace(sliced(case, other, ["dy"]), residual=LAYOUTS[other](case.residual))
    assert_same_bits(checked(crossed, backend()), checked(case, backend()))
    assert copies == []


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_out_in_any_order_of_axes(backend, order):
    chosen, x = backend(), varied((4, 4, 4, 8))
    out = put(chosen, np.zeros_like(x.transpose(order), order="C").transpose(np.argsort(order)))
    expected, _ = nbnorm.batch_norm(put(chosen, x), backend=chosen)
    nbnorm.batch_norm(put(chosen, x), out=out, backend=chosen)
    assert (to_host(out) == to_host(expected)).all()


@pytest.mark.parametrize(
    ("index", "axis", "gap"),
    [
        (np.s_[:], 1, 0),
        (np.s_[:, 2:5], 1, 3 * 40 * 4),
        (np.s_[::2], 1, 6 * 40 * 4),
        (np.s_[..., 2:], 3, 2 * 4),
        (np.s_[..., 2:], 1, None),
        (np.s_[:, :, :4, 2:], 3, None),
        (np.s_[:, ::2], 1, None),
        (np.s_[::-1], 1, None),
    ],
)
def test_which_layouts_have_one_gap(index, axis, gap):
    layout = as_array(stored_like(model := np.zeros((4, 6, 5, 8), "f")[index], model), "x").layout
    assert gap_in(layout, reduction_view(layout, (axis,))) == gap


@pytest.mark.parametrize(("pitch", "usable"), [(2**25, True), (2**26, False)])
def test_a_slice_that_reaches_past_32_bits_of_vectors_is_copied(pitch, usable):
    layout = tensor_layout((1025, 8), (pitch, 2), FLOAT16)
    assert is_usable_slice(Array(None, "", 0, layout, 0), reduction_view(layout, (1,))) == usable
