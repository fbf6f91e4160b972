"""Each of Darknet's kernels against float64: on the CPU, in the simulator and on a GPU."""

import doctest
import inspect
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbnorm import kernels
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device
from nbnorm.testing.plain.formulas import SIGNATURES, TENSORS, bound_for

from ..simulator import Simulator, standing_in
from ..support import DTYPES, ROOT, normal, python, unaligned, varied
from ..support.darknet_calls import argument_names, arguments, run, written_by
from ..support.plans import FORCED

REDUCTIONS = [kernel for kernel in SIGNATURES if written_by(kernel) is None]
PLACES = ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]
HOST_AND_GPU = [PLACES[0], PLACES[2]]
# The most values per filter. The larger ones reach many blocks, and the CPU's threads.
MOST_VALUES = {"simulator": 400, "cpu": 40_000, "cuda": 40_000}


def check(place, kernel, arrays, **options):
    accepted = inspect.signature(getattr(kernels, kernel)).parameters
    options = {name: value for name, value in options.items() if name in accepted}
    bound = bound_for(kernel, arrays, options.get("eps", 1e-5), options.get("ddof", 1))
    result = run(place, kernel, arrays, **options)
    assert bound.worst(result) <= 1
    return result


@st.composite
def problems(draw, most_values):
    plane = draw(st.sampled_from([(), (1, 1), (3,), (7, 7), (8, 8), (13, 13), (2, 3, 4), (4, 32)]))
    batch = draw(st.integers(2, max(most_values // int(np.prod(plane)), 2)))
    shape = (batch, draw(st.sampled_from([1, 2, 3, 8, 13])), *plane)
    dtype, parameters = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(DTYPES))
    offset = draw(st.sampled_from([0, 100] if "float16" in (dtype, parameters) else [0, 100, 1e6]))
    arrays = arguments(shape, dtype, parameters, offset, draw(st.integers(0, 2**16)))
    layout, aligned = LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))], draw(st.integers(0, 3)) < 3
    for name in TENSORS:
        arrays[name] = layout(arrays[name]) if aligned else unaligned(layout(arrays[name]))
    return arrays, {"eps": draw(st.sampled_from([1e-5, 0, 0.5])), "ddof": draw(st.integers(0, 1))}


@pytest.mark.parametrize("kernel", SIGNATURES)
@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_against_float64(place, kernel, data):
    arrays, options = data.draw(problems(MOST_VALUES[place]))
    check(place, kernel, arrays, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_simulator_shares_a_filter_among_blocks(layout):
    simulator, x = Simulator(FORCED), LAYOUTS[layout](varied((9, 1, 13, 13)))
    with standing_in(simulator):
        kernels.fast_mean(x)
    moments, finish = simulator.launches
    assert moments.variant.kernel.name.endswith("_moments")
    assert finish.arguments[0].parts >= 3


@pytest.mark.parametrize("place", HOST_AND_GPU)
def test_values_worked_out_by_hand(place):
    def result(kernel, *values, **options):
        names = argument_names(kernel)
        arrays = {n: np.float32(v).reshape(-1, 1) for n, v in zip(names, values, strict=True)}
        return pytest.approx(run(place, kernel, arrays, **options).ravel().tolist(), rel=1e-6)

    x, delta = [1, 2, 3, 6], [1, 0, 2, 5]
    assert result("fast_mean", x) == [3]
    assert result("fast_variance", x, 3) == [14 / 3]
    assert result("fast_variance", x, 2, ddof=0) == [18 / 4]
    assert result("normalize", x, 3, 3, eps=1) == [-1, -0.5, 0, 1.5]
    assert result("scale_bias", x, -2) == [-2, -4, -6, -12]
    assert result("add_bias", x, 10) == [11, 12, 13, 16]
    assert result("backward_bias", 100, delta) == [108]
    assert result("backward_scale", x, delta, 100) == [137]
    assert result("fast_mean_delta", delta, 3, eps=1) == [-4]
    assert result("fast_variance_delta", x, delta, 3, 3, eps=1) == [-13 / 16]
    assert result("normalize_delta", x, 3, 3, 8, 6, delta, eps=1) == [-3.5, -1, 3, 13.5]


@pytest.mark.parametrize("kernel", SIGNATURES)
@pytest.mark.parametrize("place", HOST_AND_GPU)
def test_views_and_mixed_layouts(place, kernel):
    arrays = arguments()
    wide = np.repeat(arrays["x"], 2, axis=3)
    arrays["x"], arrays["delta"] = wide[::-1, :, :, ::2], LAYOUTS["nhwc"](arrays["delta"])
    for name in arrays.keys() - TENSORS:
        arrays[name] = np.repeat(arrays[name], 2).reshape(1, -1, 1, 1)[:, ::2]
    gaps = wide[..., 1::2].copy()
    check(place, kernel, arrays, out=np.full(6, np.nan, np.float32)[::-2])
    assert np.array_equal(wide[..., 1::2], gaps)


@pytest.mark.parametrize("kernel", REDUCTIONS)
@pytest.mark.parametrize("place", PLACES)
def test_a_result_overwrites_out_or_is_new(place, kernel):
    for dtype in ("float16", "float64"):
        check(place, kernel, arguments(), out=np.full((1, 3), np.nan, dtype))
        result = check(place, kernel, arguments(dtype=dtype))
        assert (result.shape, result.dtype) == ((3,), np.promote_types(dtype, "float32"))


@pytest.mark.parametrize("kernel", SIGNATURES)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_infinity_go_only_where_the_formula_takes_them(place, kernel):
    for layout in LAYOUTS.values():
        for name in set(argument_names(kernel)) & set(TENSORS):
            arrays = arguments((5, 3, 3, 3))
            arrays[name][0, 0, 0, 0], arrays[name][4, 2, 2, 2] = np.nan, np.inf
            result = check(place, kernel, arrays | {n: layout(arrays[n]) for n in TENSORS})
            assert np.count_nonzero(~np.isfinite(result)) == 2


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_squares_that_overflow_spoil_the_variance_alone(place):
    arrays = arguments()
    arrays["x"] *= 1e30
    arrays["delta"] *= 1e30
    for kernel in ("fast_mean", "backward_bias", "fast_mean_delta"):
        assert np.isfinite(check(place, kernel, arrays)).all()
    assert np.isnan(run(place, "fast_variance", arrays)).all()


@pytest.mark.parametrize("place", PLACES)
def test_scaling_and_adding_round_as_one_operation_does(place):
    arrays = arguments()
    arrays["x"][0, :, 0, :2] = 0.0, -0.0
    x, per_filter = arrays["x"], (slice(None), None, None)
    scaled, added = x * arrays["scales"][per_filter], x + arrays["biases"][per_filter]
    assert run(place, "scale_bias", arrays | {"x": x.copy()}).tobytes() == scaled.tobytes()
    assert run(place, "add_bias", arrays | {"x": x.copy()}).tobytes() == added.tobytes()


@pytest.mark.parametrize("place", HOST_AND_GPU)
def test_half_sums_pass_the_largest_half(place):
    arrays = {"delta": np.full((4, 2, 128, 128), 8, np.float16), "bias_updates": np.float32([0, 1])}
    assert run(place, "backward_bias", arrays).tolist() == [524288, 524289]


@pytest.mark.parametrize("kernel", SIGNATURES)
def test_an_empty_batch(kernel):
    arrays = arguments((0, 3, 4))
    expected = {"fast_mean": np.nan, "fast_variance": np.nan}.get(kernel, 0)
    if written_by(kernel):
        expected = arrays[written_by(kernel)].copy()
    np.testing.assert_array_equal(run("cpu", kernel, arrays), expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("kernel", SIGNATURES)
def test_each_bad_argument_is_named_and_nothing_is_written(kernel):
    names = argument_names(kernel)
    leader = next(name for name in names if name in TENSORS)
    for name in names:
        spoilers = [lambda a: None, lambda a: a.tolist(), lambda a: a.astype(np.int32)]
        spoilers.append(np.ravel if name == leader else lambda a: a[:2])
        spoilers += [read_only] if name == written_by(kernel) else []
        for spoil in spoilers:
            arrays = arguments()
            with pytest.raises((TypeError, ValueError), match=f"^{name} must") as raised:
                getattr(kernels, kernel)(
                    *(spoil(arrays[n]) if n == name else arrays[n] for n in names)
                )
            assert "x" in names or " x" not in str(raised.value).replace(" x_norm", "")
            assert all(np.array_equal(arrays[n], fresh) for n, fresh in arguments().items())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, v: kernels.fast_variance(x, v, out=v), "out must not overlap mean"),
        (lambda x, v: kernels.fast_variance(x[:1, :, 0], v), "ddof must be below .* is 1"),
        (lambda x, v: kernels.fast_variance(x, v, ddof=-1), "ddof must be at least 0"),
        (lambda x, v: kernels.fast_mean(x, out=v[:2]), "out must have one value for each"),
        (lambda x, v: kernels.add_bias(x, x[0, :, 0]), "x must not overlap biases"),
        (lambda x, v: kernels.normalize(x, v, v, eps=-1), "eps must be finite and at least 0"),
        (lambda x, v: kernels.normalize_delta(x, v, v, v, v, x), "delta must not overlap x"),
        (lambda x, v: kernels.backward_bias(x[0, :, 0], x), "bias_updates must not overlap delta"),
    ],
)
def test_bad_combinations(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal((4, 3, 5)), np.ones(3, np.float32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_tensors(torch, device):
    x = torch.tensor([[1.0, 10], [3, 30]], dtype=torch.bfloat16).to(device)
    mean = kernels.fast_mean(x)
    kernels.normalize(x, mean, kernels.fast_variance(x, mean, ddof=0))
    assert (mean.dtype, mean.device, mean.tolist()) == (torch.float32, x.device, [2, 20])
    assert x.tolist() == [[-1, -1], [1, 1]]


@pytest.mark.gpu
def test_host_and_device_arrays_do_not_mix():
    with pytest.raises(ValueError, match="bias_updates must be where delta is"):
        kernels.backward_bias(np.zeros(3), to_device(normal((4, 3))))


def test_the_folder_works_alone(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    script = (
        "import sys; sys.modules['nbnorm'] = None; import numpy as np; "
        "from kernels import fast_mean; print(fast_mean(np.float32([[1, 4], [2, 6]])))"
    )
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "[1.5 5. ]\n", done.stderr


def test_importing_them_loads_no_compiler():
    script = (
        "import sys; from nbnorm.kernels import normalize; from nbnorm import BatchNorm, darknet; "
        "print(sorted({'numba', 'cupy', 'ml_dtypes', 'torch'} & sys.modules.keys()))"
    )
    assert python("-c", script).stdout == "[]\n"


@pytest.mark.parametrize("kernel", SIGNATURES)
def test_help_has_the_arguments_and_an_example_that_runs(kernel):
    function = getattr(kernels, kernel)
    listed = function.__doc__.partition("Args:")[2].partition("Example:")[0]
    assert all(name in listed for name in inspect.signature(function).parameters)
    assert f"plain.{kernel}_kernel" in function.__doc__
    (example,) = doctest.DocTestFinder().find(function)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 2) == (0, True)
