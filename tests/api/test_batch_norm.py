"""The interface, on each of our back ends."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.testing.arrays.transfer import LAYOUTS, channels_last, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import DTYPES, assert_same_bits, assert_within_tolerance, normal, varied

SHAPES = [
    (37, 5),
    (300, 129),
    (6, 3, 50),
    (70, 6, 2, 2),
    (9, 58, 7, 7),
    (5, 3, 13, 13),
    (2, 4, 3, 5, 6),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_rank(runner, dtype, layout, training):
    for shape in SHAPES:
        case = Case.around(LAYOUTS[layout](varied(shape, dtype)), training=training)
        results = runner.check(case)
        assert results["y"].dtype == results["dx"].dtype == dtype
        assert results["y"].strides == results["dx"].strides == case.x.strides


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "shape", [(16, 24, 56, 56), (33, 301, 7, 7), (31, 3, 113, 113), (3, 5000, 1, 33)]
)
def test_tensors_of_many_blocks_give_the_same_bits_each_time(runner, shape, dtype, layout):
    case = Case.around(LAYOUTS[layout](varied(shape, dtype)))
    assert_same_bits(runner.check(case), runner.run(case))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 2, -1, (1, 2, 3), (1, 2), (2, 3), (0, 1), (1, 3), (0, 2)])
def test_channel_axes(runner, axis, layout):
    case = Case.around(LAYOUTS[layout](varied((6, 3, 4, 5))), channel_axis=axis)
    results = runner.check(case)
    assert results["y"].strides == case.x.strides
    assert results["mean"].shape == results["dweight"].shape == case.weight.shape


@pytest.mark.parametrize(
    "options",
    [{"ddof": 1}, {"running_ddof": 0}, {"ddof": 2, "running_ddof": 3}, {"eps": 0}, {"eps": 10},
     {"momentum": 0}, {"momentum": 1}, {"momentum": -0.125}, {"momentum": np.float32(0.5)}],
    ids=str,
)  # fmt: skip
def test_options(runner, options):
    runner.check(Case.around(normal((3, 4, 5)), **options))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("parameter_dtype", DTYPES)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_parameters_of_any_dtype_and_shape(runner, dtype, parameter_dtype, training):
    case = Case.around(varied((8, 6, 5, 5), dtype), training=training)
    shapes = {"weight": (1, 6, 1, 1), "bias": (2, 3), "running_mean": (6,), "running_var": (6, 1)}
    changed = {
        name: getattr(case, name).astype(parameter_dtype).reshape(shapes[name]) for name in shapes
    }
    results = runner.check(replace(case, **changed))
    assert (results["dweight"].shape, results["dweight"].dtype) == ((1, 6, 1, 1), parameter_dtype)
    assert (results["dbias"].shape, results["dbias"].dtype) == ((2, 3), parameter_dtype)


def test_strided_parameters_and_statistics_that_share_a_table(runner):
    case = Case.around(varied((8, 5, 3)))
    table = runner.put(np.stack([case.weight, case.bias, case.running_mean, case.running_var], 1))
    weight, bias, mean, variance = table.T
    y, _ = nbnorm.batch_norm(
        runner.put(case.x), weight, bias, running_mean=mean, running_var=variance
    )
    bounds = case.bars()
    for name, result in {"y": y, "running_mean": mean, "running_var": variance}.items():
        assert bounds[name].worst(to_host(result)) <= 1


def test_inference_keeps_all_of_a_float64_running_mean(runner):
    case = Case.around(normal((8, 3, 16)) + np.float32(1e6), training=False)
    runner.check(replace(case, running_mean=np.full(3, 1e6 + 0.02)))


def test_no_momentum_is_a_cumulative_average(runner):
    mean, variance, count = map(runner.put, (np.full(1, 9.0), np.ones(1), np.array(0)))
    state = {"running_mean": mean, "running_var": variance, "num_batches_tracked": count}
    seen = []
    for centre in (1, 2, 6):
        x = runner.put(np.array([[centre - 1], [centre + 1]], np.float32))
        nbnorm.batch_norm(x, **state, momentum=None)
        seen.append(float(mean[0]))
    nbnorm.batch_norm(x, **state, momentum=None, training=False)
    assert seen == pytest.approx([1, 1.5, 3])
    assert (int(count), float(variance[0])) == (3, pytest.approx(2))


def test_a_counter_on_the_host_counts_for_x_anywhere(runner):
    mean, variance, count = runner.put(np.zeros(1)), runner.put(np.ones(1)), np.array([3])
    x = runner.put(np.array([[7], [9]], np.float32))
    nbnorm.batch_norm(
        x, running_mean=mean, running_var=variance, num_batches_tracked=count, momentum=None
    )
    assert (count[0], float(mean[0])) == (4, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(8, 5, 7, 7), (40, 6, 32, 32)])
def test_in_place(runner, shape, layout):
    case = Case.around(LAYOUTS[layout](varied(shape)))
    expected = runner.run(case)
    x, dy, weight, bias = map(runner.put, (case.x, case.dy, case.weight, case.bias))
    _, saved = nbnorm.batch_norm(x, weight, bias)
    assert nbnorm.batch_norm_backward(dy, saved, out=dy).dx is dy
    y, saved = nbnorm.batch_norm(x, weight, bias, out=x)
    assert y is x
    assert_same_bits(
        {"y": to_host(x), "dx": to_host(dy)}, {name: expected[name] for name in ("y", "dx")}
    )
    with pytest.raises(ValueError, match="out=x overwrote"):
        nbnorm.batch_norm_backward(dy, saved)


def test_a_frozen_backward_without_weight_does_not_need_x(runner):
    x, mean, variance = map(runner.put, (normal((4, 2)), np.zeros(2), np.full(2, 4.0)))
    options = {"running_mean": mean, "running_var": variance, "training": False, "eps": 0}
    _, saved = nbnorm.batch_norm(x, None, mean.copy(), **options, out=x)
    gradients = nbnorm.batch_norm_backward(runner.put(np.ones((4, 2), np.float32)), saved)
    assert (to_host(gradients.dx) == 0.5).all()
    assert (to_host(gradients.dbias) == 4).all()


def test_out_may_be_a_view_and_its_surroundings_stay(runner):
    case = Case.around(varied((4, 3, 5, 5)))
    canvas = runner.put(channels_last(np.full((4, 7, 5, 5), 7, np.float32)))
    nbnorm.batch_norm(*map(runner.put, (case.x, case.weight, case.bias)), out=canvas[:, 2:5])
    canvas = to_host(canvas)
    assert case.bars()["y"].worst(canvas[:, 2:5]) <= 1
    assert (canvas[:, [0, 1, 5, 6]] == 7).all()


@pytest.mark.parametrize("training", [True, False])
def test_saved_owns_its_per_channel_values(runner, training):
    case = Case.around(varied((6, 3, 4)), training=training)
    x, dy, *owned = map(
        runner.put, (case.x, case.dy, case.weight, case.running_mean, case.running_var)
    )
    weight, mean, variance = owned
    _, saved = nbnorm.batch_norm(
        x, weight, running_mean=mean, running_var=variance, training=training
    )
    assert saved.backend == runner.backend.name
    for array in owned:
        array[...] = 100
    for _ in range(2):
        assert case.bars()["dx"].worst(to_host(nbnorm.batch_norm_backward(dy, saved).dx)) <= 1
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(saved)


@pytest.mark.parametrize(
    "options", [{}, {"training": False}, {"ddof": 1}, {"channel_axis": (1, 2, 3)}], ids=str
)
def test_a_backward_from_given_statistics(runner, options):
    case = Case.around(channels_last(varied((6, 3, 4, 2)) + np.float32(1e4)), **options)
    bounds = case.bars()
    given = (case.x, case.weight, bounds["mean"].exact, bounds["invstd"].exact)
    saved = nbnorm.Saved.from_statistics(*map(runner.put, given), **options)
    gradients = nbnorm.batch_norm_backward(runner.put(case.dy), saved)
    for name in ("dx", "dweight", "dbias"):
        assert bounds[name].worst(to_host(getattr(gradients, name))) <= 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_tensors(runner, torch, dtype, layout):
    case = Case.around(LAYOUTS[layout](varied((5, 6, 7, 7), dtype)))
    device = "cpu" if runner.backend.on_host else "cuda"

    def tensor(array):
        return torch.from_numpy(array.astype(float)).to(device, getattr(torch, array.dtype.name))

    running = {name: tensor(getattr(case, name)) for name in ("running_mean", "running_var")}
    x, weight = tensor(case.x), tensor(case.weight).requires_grad_()
    y, saved = nbnorm.batch_norm(x, weight, tensor(case.bias), **running)
    gradients = nbnorm.batch_norm_backward(tensor(case.dy), saved)
    assert (y.stride(), y.dtype, y.device) == (x.stride(), x.dtype, x.device)
    results = {"y": y, "mean": saved.mean, "invstd": saved.invstd, **running}
    results |= {name: getattr(gradients, name) for name in ("dx", "dweight", "dbias")}
    assert_within_tolerance(
        case,
        {name: t.double().cpu().numpy().astype(str(t.dtype)[6:]) for name, t in results.items()},
    )


def test_each_fallback_is_logged_with_its_reason(caplog):
    x = normal((4, 3))
    with caplog.at_level("INFO", "nbnorm"):
        _, saved = nbnorm.batch_norm(x, backend=("cudnn", "cpu"))
        nbnorm.batch_norm_backward(x, saved)
        nbnorm.batch_norm(x, backend=("cpu", "cudnn"))
    told = "the cpu back end ran, since the cudnn back end cannot run this: it takes GPU arrays"
    assert sum(message.startswith(told) for message in caplog.messages) == 2


def test_a_tuple_of_back_ends_is_tried_in_order_both_ways():
    x = normal((4, 3))
    _, saved = nbnorm.batch_norm(x, backend=("cudnn", "cuda", "cpu"))
    assert saved.backend == "cpu"
    assert nbnorm.batch_norm_backward(x, saved).dx.shape == x.shape
    with pytest.raises(
        nbnorm.BackendError, match=r"(?s)cudnn back end.*cuda back end.*on the host"
    ):
        nbnorm.batch_norm_backward(x, saved, backend=("cudnn", "cuda"))
