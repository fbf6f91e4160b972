"""A bad argument raises an error that names it, before anything is written."""

import numpy as np
import pytest

import nbnorm

from ..support import normal


def read_only(array):
    array.flags.writeable = False
    return array


X = normal((4, 3, 2))
BUFFER = np.zeros(30, np.float32)
BAD = [
    ({"x": [[1.0, 2.0]]}, TypeError, "x must be a NumPy.*got list"),
    ({"x": X.astype(int)}, TypeError, "x must be float16.*got int64"),
    ({"x": X.astype(complex)}, TypeError, "x must be float16.*got complex128"),
    ({"x": X.astype(">f4")}, TypeError, "x must be.*native byte order, got >f4"),
    ({"x": np.ma.masked_less(X, 0)}, TypeError, "x must be a plain array"),
    ({"x": X[0, :, 0]}, ValueError, r"x must have 2 or more axes, got shape \(3,\)"),
    ({"weight": np.ones(4)}, ValueError, r"weight must have one value for each of x's 3.*\(4,\)"),
    ({"weight": 2.0}, TypeError, "weight must be a NumPy.*got float"),
    ({"bias": np.ones(3, int)}, TypeError, "bias must be float16.*got int64"),
    ({"running_var": None}, ValueError, "must come together, got only running_mean"),
    ({"running_mean": None, "running_var": None, "training": False}, ValueError, "must be given"),
    ({"running_var": read_only(np.ones(3))}, ValueError, "running_var must be writable"),
    (
        {"running_mean": BUFFER[:3], "running_var": BUFFER[2:5]},
        ValueError,
        "must not overlap running_mean",
    ),
    ({"running_mean": BUFFER[:3], "weight": BUFFER[:3]}, ValueError, "must not overlap weight"),
    ({"training": "no"}, TypeError, "training must be True or False"),
    ({"momentum": float("nan")}, ValueError, "momentum must be finite"),
    ({"momentum": "0.1"}, TypeError, "momentum must be a number, got str"),
    (
        {"momentum": None, "num_batches_tracked": None},
        ValueError,
        "num_batches_tracked must be given",
    ),
    ({"num_batches_tracked": 3}, TypeError, "num_batches_tracked must be.*got int"),
    ({"num_batches_tracked": np.zeros(1)}, TypeError, "must be an int64 array, got float64"),
    ({"num_batches_tracked": np.zeros(2, np.int64)}, ValueError, "must hold one value"),
    ({"eps": -1e-9}, ValueError, "eps must be finite and at least 0"),
    ({"eps": float("inf")}, ValueError, "eps must be finite"),
    ({"channel_axis": 3}, ValueError, "channel_axis must be from -3 to 2, got 3"),
    ({"channel_axis": (1, -2)}, ValueError, "distinct axes"),
    ({"channel_axis": ()}, ValueError, "one or more"),
    ({"channel_axis": 1.0}, TypeError, "channel_axis must be an axis"),
    ({"ddof": -1}, ValueError, "ddof must be at least 0"),
    ({"ddof": 8}, ValueError, "ddof must be below the 8 values per channel"),
    ({"running_ddof": 8}, ValueError, "running_ddof must be below"),
    ({"ddof": 0.5}, TypeError, "ddof must be an integer"),
    ({"out": np.zeros((4, 3), np.float32)}, ValueError, "out must have x's shape"),
    ({"out": np.zeros(X.shape)}, TypeError, "out must have x's dtype, float32, got float64"),
    ({"out": read_only(X.copy())}, ValueError, "out must be writable"),
    ({"out": X[::-1]}, ValueError, "out must not overlap x"),
    (
        {"x": BUFFER[:24].reshape(X.shape), "out": BUFFER[6:].reshape(X.shape)},
        ValueError,
        "overlap x",
    ),
    ({"out": np.ndarray(X.shape, "f", BUFFER, 0, (0, 8, 4))}, ValueError, "overlap itself"),
    ({"backend": "gpu"}, ValueError, "backend must be 'auto', 'cuda'.*got 'gpu'"),
    ({"backend": ("cpu", None)}, TypeError, "backend must be.*got None"),
    ({"backend": ()}, ValueError, "at least one back end"),
    ({"backend": "cuda"}, nbnorm.BackendError, "x is on the host; use cupy.asarray"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD, ids=[entry[2] for entry in BAD])
def test_forward(changes, kind, message):
    state = {
        "running_mean": np.zeros(3),
        "running_var": np.zeros(3),
        "num_batches_tracked": np.array(0),
        "out": np.zeros_like(X),
    }
    with pytest.raises(kind, match=message):
        nbnorm.batch_norm(**{"x": X, **state, **changes})
    assert not any(array.any() for array in (*state.values(), BUFFER))


def test_backward():
    y, saved = nbnorm.batch_norm(X)
    with pytest.raises(TypeError, match=r"saved must be.*got tuple"):
        nbnorm.batch_norm_backward(y, (y, saved))
    with pytest.raises(ValueError, match="dy must have x's shape"):
        nbnorm.batch_norm_backward(y[:2], saved)
    with pytest.raises(TypeError, match="dy must have x's dtype"):
        nbnorm.batch_norm_backward(y.astype(float), saved)
    with pytest.raises(ValueError, match="out must not overlap x"):
        nbnorm.batch_norm_backward(y, saved, out=X)
    with pytest.raises(ValueError, match="out must not overlap dy"):
        nbnorm.batch_norm_backward(y, saved, out=y[::-1])


def test_from_statistics():
    with pytest.raises(ValueError, match="invstd must have one value for each"):
        nbnorm.Saved.from_statistics(X, None, np.zeros(3), np.ones(2))


def test_a_cudnn_mode():
    with pytest.raises(ValueError, match=r"mode must be one of.*got 'fast'"):
        nbnorm.cudnn.Backend(mode="fast")


def test_torch_tensors_that_are_not_plain_memory(torch):
    with pytest.raises(TypeError, match="on the CPU or a CUDA device, got a tensor on meta"):
        nbnorm.batch_norm(torch.empty(2, 2, device="meta"))
    with pytest.raises(TypeError, match="plain strided"):
        nbnorm.batch_norm(torch.eye(2).to_sparse())


@pytest.mark.gpu
def test_nothing_moves_between_host_and_device(cupy):
    with pytest.raises(ValueError, match=r"weight must be where x is, on CUDA device.*the host"):
        nbnorm.batch_norm(cupy.asarray(X), np.ones(3))
    with pytest.raises(ValueError, match="bias must be where x is, on the host"):
        nbnorm.batch_norm(X, None, cupy.ones(3))
    with pytest.raises(nbnorm.BackendError, match="x is on a GPU"):
        nbnorm.batch_norm(cupy.asarray(X), backend="cpu")


def test_a_negative_count_is_refused_before_anything_is_written():
    state = {"running_mean": np.zeros(3), "running_var": np.ones(3)}
    with pytest.raises(ValueError, match="num_batches_tracked must be at least 0, got -1"):
        nbnorm.batch_norm(np.eye(3), **state, momentum=None, num_batches_tracked=np.array(-1))
    assert not state["running_mean"].any()


def test_check_overflow_is_a_flag():
    with pytest.raises(TypeError, match="check_overflow must be True or False, got 'no'"):
        nbnorm.cudnn.Backend(check_overflow="no")
