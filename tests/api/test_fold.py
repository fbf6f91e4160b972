import numpy as np
import pytest

import nbnorm
from nbnorm.testing import reference
from nbnorm.testing.arrays.transfer import to_device, to_host
from nbnorm.testing.oracle.tolerances import ErrorBound

from ..support import DTYPES, normal


def parameters(dtype="float64"):
    """The bias before, and the weight, bias, mean and variance of the batch norm."""
    return [*normal((4, 5), dtype), np.linspace(0.5, 3, 5).astype(dtype)]


@pytest.mark.parametrize("absent", [(), (0,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("channel_axis", [0, -1])
def test_one_dense_layer_does_the_work_of_two(channel_axis, absent):
    x, matrix = normal((7, 3), "float64"), normal((3, 5), "float64", seed=2)
    values = [None if i in absent else array for i, array in enumerate(parameters())]
    offset, weight, bias, mean, variance = values
    hidden = x @ matrix + (0 if offset is None else offset)
    state = {"running_mean": mean, "running_var": variance, "eps": 0.25}
    exact = reference.forward(hidden, weight, bias, **state, training=False).y
    stored = matrix.T if channel_axis == 0 else matrix
    w, b = nbnorm.fold(stored, *values, 0.25, channel_axis=channel_axis)
    assert w.strides == stored.strides
    assert x @ (w.T if channel_axis == 0 else w) + b == pytest.approx(exact, abs=1e-11)


def test_a_grouped_pytorch_convolution(torch):
    conv, norm = torch.nn.Conv2d(4, 6, 3, groups=2), torch.nn.BatchNorm2d(6, momentum=1.0)
    x = torch.tensor(normal((2, 4, 5, 5)))
    norm(conv(x))
    w, b = nbnorm.fold(conv.weight, conv.bias, *list(norm.state_dict().values())[:4])
    folded = torch.nn.functional.conv2d(x, w, b, groups=2)
    torch.testing.assert_close(folded, norm.eval()(conv(x)))


@pytest.mark.parametrize(
    ("move", "dtype"),
    [
        *((np.copy, dtype) for dtype in DTYPES),
        pytest.param(to_device, "float32", marks=pytest.mark.gpu),
    ],
)
def test_results_are_right_to_the_last_place(move, dtype):
    filters, values = normal((5, 2, 3, 3), dtype), parameters("float32")
    offset, weight, bias, mean, variance = (array.astype(float) for array in values)
    scale, given = weight / np.sqrt(variance + 1e-5), move(filters)
    w, b = map(to_host, nbnorm.fold(given, *map(move, values)))
    assert (w.dtype, b.dtype, to_host(given).tobytes()) == (dtype, "float32", filters.tobytes())
    exact = filters.astype(float) * scale[:, None, None, None]
    assert ErrorBound(exact, 1e-15 * np.abs(exact)).worst(w) <= 1
    assert ErrorBound((offset - mean) * scale + bias, 0.0).worst(b) <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv_weight": np.ones(5)}, "conv_weight must have 2 or more axes"),
        ({"conv_weight": np.ones((3, 5))}, "conv_bias must have one value .* conv_weight's 3"),
        ({"running_var": None}, "running_var must be a NumPy"),
        ({"eps": -1}, "eps must be finite and at least 0"),
        ({"channel_axis": 2}, "channel_axis must be from -2 to 1"),
        ({"channel_axis": (0, 1)}, "channel_axis must be one axis"),
    ],
)
def test_bad_arguments(change, message):
    names = "conv_bias", "weight", "bias", "running_mean", "running_var"
    good = {"conv_weight": np.ones((5, 3)), **dict(zip(names, parameters(), strict=True))}
    with pytest.raises((TypeError, ValueError), match=message):
        nbnorm.fold(**good | change)
