"""The checks and the shape arithmetic of cuDNN's convolutions and RNNs. They need no GPU."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbnorm import BackendError, cudnn
from nbnorm.cudnn import library
from nbnorm.cudnn.arguments import on_one_gpu
from nbnorm.cudnn.conv.shapes import geometry_of, is_channels_last, layout_in_order
from nbnorm.cudnn.rnn.shapes import architecture_of, checked_lengths
from nbnorm.cudnn.rnn.weights import Slot, flatten
from nbnorm.kernels.dtypes import FLOAT32
from nbnorm.kernels.tensor.array import as_array
from nbnorm.testing.arrays.transfer import channels_last

from ..support.convolution_reference import convolutions
from ..support.cudnn import sliced
from ..support.rnn_reference import GATES, recurrences


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


X, W, DY = zeros(2, 4, 5, 5), zeros(6, 4, 3, 3), zeros(2, 6, 3, 3)


@given(st.integers(1, 3).flatmap(convolutions))
def test_the_shape_of_a_convolution(problem):
    geometry = geometry_of(problem.x_shape, problem.w_shape, **problem.options)
    assert geometry.y == problem.y_shape
    x, w, y, *options = geometry.with_two_axes_or_more()
    assert len(x) >= 4
    assert geometry_of(x, w, *options, problem.groups).y == y


def test_the_first_array_whose_order_shows_decides():
    def order(*arrays):
        return is_channels_last(*(as_array(array, "x").layout for array in arrays))

    assert order(channels_last(X), W)
    assert order(sliced(channels_last(X)), W)
    assert not order(X, channels_last(W))
    for either in (zeros(2, 1, 5, 5), zeros(2, 4, 1, 1)):
        assert order(either, channels_last(W))
        assert not order(channels_last(either), W)
        assert not order(either)


@pytest.mark.parametrize(
    ("shape", "last", "strides"),
    [
        ((2, 1, 3, 5), True, (15, 1, 5, 1)),
        ((2, 1, 3, 5), False, (15, 15, 5, 1)),
        ((1, 4, 1, 1), True, (4, 1, 4, 4)),
        ((2, 3, 1, 4, 5), True, (60, 1, 60, 15, 3)),
    ],
)
def test_an_axis_of_one_has_the_stride_of_its_order(shape, last, strides):
    assert layout_in_order(shape, FLOAT32, last).strides == tuple(4 * step for step in strides)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a NumPy, CuPy"),
        ({"x": zeros(2, 4)}, ValueError, "1 to 3 spatial axes"),
        ({"x": zeros(2, 4, 0, 5)}, ValueError, "only the batch may be empty"),
        ({"w": zeros(6, 4, 3)}, ValueError, "w must have 4 axes"),
        ({"w": zeros(6, 3, 3, 3)}, ValueError, "w must have 4 channels"),
        ({"w": W.astype("float16")}, TypeError, "w must have x's dtype, float32, got float16"),
        ({"groups": 4}, ValueError, "groups must divide x's 4 channels and w's 6 filters"),
        ({"groups": 2}, ValueError, "w must have 2 channels"),
        ({"groups": True}, TypeError, "groups must be an integer"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 2**32 + 1}, ValueError, "stride must be at most"),
        ({"stride": (1, 1, 1)}, ValueError, "one for each of the 2 spatial axes"),
        ({"padding": (0, -1)}, ValueError, "padding must be at least 0"),
        ({"padding": "same"}, TypeError, "padding must be an integer"),
        ({"padding": 2**30, "stride": 2**30}, ValueError, "at most 2147483647 with its padding"),
        ({"dilation": (1, 3)}, ValueError, "on axis 3 it spans 7"),
        ({"bias": zeros(4)}, ValueError, "each of the result's 6 channels"),
        ({"out": zeros(2, 6, 3, 4)}, ValueError, r"out must have shape \(2, 6, 3, 3\)"),
        ({"out": DY.astype("float64")}, TypeError, "out must have x's dtype"),
        ({"w": zeros(4, 4, 1, 1), "out": X}, ValueError, "out must not overlap x"),
        ({"out": DY, "bias": DY[0, :, 0, 0]}, ValueError, "out must not overlap bias"),
        ({"tensor_cores": False}, ValueError, "tensor_cores must be one of"),
        ({"autotune": "yes"}, TypeError, "autotune must be True or False"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit must be at least 0"),
        ({"pad": 1}, TypeError, "the options are stride, .*got pad"),
        ({"padding": 2**14}, BackendError, "at most 2147483647 elements, and y has shape"),
    ],
)
def test_a_bad_convolution(changes, kind, message):
    with pytest.raises(kind, match=message):
        cudnn.convolution_forward(**{"x": X, "w": W} | changes)


def test_a_bad_gradient():
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 6, 2, 2\), that of y for x"):
        cudnn.convolution_backward_data(DY, W, X.shape, stride=2)
    with pytest.raises(ValueError, match="each of the result's 4 channels"):
        cudnn.convolution_backward_data(DY, W, X.shape, zeros(6))
    with pytest.raises(TypeError, match="x_shape must be a tuple of integers, got ndarray"):
        cudnn.convolution_backward_data(DY, W, X)
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 7, 3, 3\)"):
        cudnn.convolution_backward_filter(X, DY, (7, 4, 3, 3))
    with pytest.raises(TypeError, match="dy must have x's dtype"):
        cudnn.convolution_backward_filter(X, DY.astype("float16"), W.shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: cudnn.convolution_forward(X, W),
        lambda: cudnn.convolution_backward_data(DY, W, X.shape),
        lambda: cudnn.convolution_backward_filter(X, DY, W.shape),
        lambda: cudnn.RNN("lstm", 3, 4),
    ],
)
def test_without_cudnn_the_error_says_how_to_get_it(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    monkeypatch.setattr(library, "_search", library._search.__wrapped__)
    with pytest.raises(BackendError, match=r"cuDNN 9 was not found.*pip install"):
        call()


def test_arrays_must_share_a_gpu():
    x, w = as_array(X, "x"), as_array(W, "w")
    x.device = 0
    with pytest.raises(BackendError, match=r"w is on the host; use cupy.asarray\(w\)"):
        on_one_gpu({"x": x, "bias": None, "w": w})
    w.device = 1
    with pytest.raises(ValueError, match="w must be on CUDA device 0 with x"):
        on_one_gpu({"x": x, "w": w})


@given(st.tuples(st.sampled_from(list(GATES)), st.booleans()).flatmap(lambda p: recurrences(*p)))
def test_the_parameters_of_an_rnn(problem):
    architecture = architecture_of(
        *(problem.mode, problem.inputs, problem.hidden, problem.layers, problem.directions == 2),
        *("skip" if problem.skip else "linear", np.float32),
    )
    shapes = [(parameter.key, parameter.shape) for parameter in architecture.parameters()]
    assert shapes == list(problem.parameter_shapes().items())


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"mode": "LSTM"}, ValueError, "mode must be one of .*'gru'"),
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1"),
        ({"num_layers": 1.5}, TypeError, "num_layers must be an integer"),
        ({"bidirectional": "no"}, TypeError, "bidirectional must be True or False"),
        ({"dtype": "bfloat16"}, TypeError, "dtype must be one of"),
        ({"dtype": None}, TypeError, "dtype must be one of"),
        ({"input_mode": "skip"}, ValueError, "input_size must equal hidden_size, 4"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"hidden_size": 2**15}, BackendError, "weight_hh_l0 has shape .*narrower"),
        (
            {"hidden_size": 20000, "num_layers": 3, "bidirectional": True},
            BackendError,
            "weight_ih_l1 has shape",
        ),
        ({"tensor_cores": "off"}, ValueError, "tensor_cores must be one of"),
    ],
)
def test_a_bad_rnn(changes, kind, message):
    with pytest.raises(kind, match=message):
        cudnn.RNN(**{"mode": "gru", "input_size": 3, "hidden_size": 4} | changes)


GRU = architecture_of("gru", 3, 4, 2, True, "linear", "float32")
WIDE_BATCH = np.broadcast_to(zeros(1), (1, 2**27, 3))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: GRU.checked_input(zeros(5, 2, 4)), ValueError, r"shape \(time, batch, 3\)"),
        (lambda: GRU.checked_input(zeros(0, 2, 3)), ValueError, "not be empty"),
        (lambda: GRU.checked_input(zeros(5, 2, 3, dtype="f8")), TypeError, "the RNN's dtype"),
        (lambda: GRU.checked_input(zeros(65536, 1, 3)), BackendError, "at most 65535 time steps"),
        (lambda: GRU.checked_input(WIDE_BATCH), BackendError, "hy has shape"),
        (lambda: GRU.checked_states(2, hx=zeros(2, 2, 4), cx=None), ValueError, r"\(4, 2, 4\)"),
        (lambda: GRU.checked_states(2, hx=None, cx=zeros(4, 2, 4)), ValueError, "no cell state"),
        (lambda: checked_lengths([5], 5, 2), ValueError, "each of x's 2 sequences"),
        (lambda: checked_lengths([5, 6], 5, 2), ValueError, "lengths must be at most 5"),
        (lambda: checked_lengths([5, 0], 5, 2), ValueError, "lengths must be at least 1"),
        (lambda: checked_lengths(np.ones(2), 5, 2), TypeError, "lengths must be an integer"),
        (lambda: checked_lengths(5, 5, 2), TypeError, "sequence of integers on the host"),
    ],
)
def test_bad_sequences(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_state_dict_is_checked_and_flattened():
    slots = {"w": Slot(1, (2, 2)), "b": Slot(0, (1,))}
    state = {"w": np.array([[1.0, 3], [2, 4]]).T, "b": [5]}
    assert flatten(state, slots, 6, "float16").tolist() == [5, 1, 2, 3, 4, 0]
    for bad, message in [
        ({"w": state["w"], "c": [5]}, r"missing: \['b'\], unexpected: \['c'\]"),
        (state | {"w": zeros(2)}, r"state\['w'\] must have shape \(2, 2\)"),
        (state | {"b": [1e6]}, "must fit in float16"),
    ]:
        with pytest.raises(ValueError, match=message):
            flatten(bad, slots, 6, "float16")
