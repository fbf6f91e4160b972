"""Darknet's layer, and the exact relation between its two paths."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbnorm import BackendError, darknet
from nbnorm.backends import CpuBackend, CudnnBackend
from nbnorm.darknet import BUFFERS, BatchNormLayer
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device, to_host
from nbnorm.testing.oracle.tolerances import TOLERANCE

from ..support import normal, varied

EPS = 1e-5
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WITH_CUDNN = ["cpu", pytest.param("cuda", marks=pytest.mark.cudnn)]
X, DELTA = np.float32([[1], [2], [3], [6]]), np.float32([[1], [0], [2], [5]])


def put(array, device):
    return array.copy("K") if device == "cpu" else to_device(array)


def buffers(layer):
    return {name: to_host(getattr(layer, name)).copy() for name in BUFFERS}


def build(device, path, filters, **options):
    layer = BatchNormLayer(filters, device=device, path=path, **options)
    layer.scales = put(np.linspace(2, -1.5, filters, dtype=layer.scales.dtype), device)
    layer.biases = put(np.linspace(1, 3, filters, dtype=layer.scales.dtype), device)
    return layer


class LikeCudnn(CpuBackend):
    """On the host, the cpu back end stands in for cuDNN: both are the standard batch norm."""

    admit = CudnnBackend().admit


@pytest.fixture(scope="class")
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            patch.setattr(darknet, "CUDNN", LikeCudnn())
        yield request.param


@pytest.mark.parametrize("device", WITH_CUDNN, indirect=True)
class TestWithCudnn:
    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(
        batch=st.integers(3, 9),
        filters=st.integers(1, 9),
        plane=st.sampled_from([(), (1, 1), (2, 1), (7, 7), (4, 8)]),
        layout=st.sampled_from(list(LAYOUTS.values())),
        spread=st.sampled_from([1, 1e-3]),  # at the second, eps matters
        seed=st.integers(0, 2**16),
    )
    def test_the_relation_of_the_paths(self, device, batch, filters, plane, layout, spread, seed):
        shape = (batch, filters, *plane)
        x = layout(spread * varied(shape, "float64", seed))
        delta = layout(varied(shape, "float64", seed + 1))

        def step(path):
            layer = build(device, path, filters, dtype="float64")
            y, dx = layer.forward(put(x, device)), layer.backward(put(delta, device))
            assert layer.last_path == path
            assert (layer.x_norm is None) == (path == "cudnn")
            per_filter = (filters,) + (1,) * len(plane)
            results = {name: array.reshape(per_filter) for name, array in buffers(layer).items()}
            return results | {"y": to_host(y), "dx": to_host(dx)}

        own, cudnn, m = step("steps"), step("cudnn"), x.size // filters
        invstd = 1 / np.sqrt(own["variance"] + EPS)
        ratio, x_hat = invstd / cudnn["variance"], (x - cudnn["mean"]) * cudnn["variance"]
        gain = own["scales"] * invstd
        excess = gain * (1 - ratio**2) * x_hat * cudnn["scale_updates"] / m

        def same(a, b, scale):
            assert np.all(np.abs(a - b) <= TOLERANCE["float64"] * (np.abs(b) + scale))

        same(cudnn["variance"], 1 / np.sqrt(own["variance"] * (m - 1) / m + EPS), 0)
        same(own["mean"], cudnn["mean"], spread)
        same(own["rolling_mean"], cudnn["rolling_mean"], 0.01 * spread)
        same(own["rolling_variance"], cudnn["rolling_variance"], 0)
        same(own["y"] - own["biases"], ratio * (cudnn["y"] - own["biases"]), 1)
        same(own["bias_updates"], cudnn["bias_updates"], np.sqrt(m))
        same(own["scale_updates"], ratio * cudnn["scale_updates"], np.sqrt(m))
        same(own["dx"], ratio * cudnn["dx"] + excess, np.abs(gain))
        assert np.all(ratio < 1)

    def test_auto_takes_cudnn_for_training_alone(self, device):
        layer = build(device, "auto", 1)
        y = to_host(layer.forward(put(X, device)))
        assert layer.last_path == "cudnn"
        assert np.allclose(y, 2 * (X - 3) / np.sqrt(14 / 4 + EPS) + 1)
        for _ in range(2):
            layer.backward(put(DELTA, device))
        assert np.allclose(buffers(layer)["bias_updates"], 16)
        assert np.allclose(buffers(layer)["scale_updates"], 26 / np.sqrt(14 / 4 + EPS))
        y = to_host(layer.forward(put(X, device), train=False))
        assert np.allclose(y, 2 * (X - 0.03) / np.sqrt(0.14 / 3 + EPS) + 1)


@pytest.mark.parametrize("place", DEVICES)
def test_the_step_path_by_hand(place):
    layer, x, delta = build(place, "steps", 1), put(X, place), put(DELTA, place)
    root = np.sqrt(14 / 3 + EPS)
    for steps, tracked in [(1, 0.01), (2, 0.0199)]:
        y, dx = to_host(layer.forward(x)), to_host(layer.backward(delta))
        expected = {"mean": 3, "variance": 14 / 3, "mean_delta": -16 / root}
        expected |= {"rolling_mean": 3 * tracked, "rolling_variance": 14 / 3 * tracked}
        expected |= {"bias_updates": 8 * steps, "scale_updates": 13 / root * steps}
        expected |= {"variance_delta": -13 / root**3, "scales": 2, "biases": 1}
        assert {name: array[0] for name, array in buffers(layer).items()} == pytest.approx(expected)
        assert np.allclose(y, 2 * (X - 3) / root + 1)
        assert np.allclose(to_host(layer.x_norm), (X - 3) / root)
        # The exact gradient would divide the last term by 3.
        assert np.allclose(dx, 2 * (DELTA - 2) / root - 26 * (X - 3) / root**3 / 4)
    assert (to_host(x).tolist(), to_host(delta).tolist()) == (X.tolist(), DELTA.tolist())


def test_inference_changes_nothing_and_backward_stays_with_the_training_batch():
    layer, x = build("cpu", "auto", 1), X.copy()
    assert np.allclose(layer.forward(X[:1], train=False), 2 / np.sqrt(EPS) + 1)
    with pytest.raises(ValueError, match="forward with train=True"):
        layer.backward(DELTA[:1])
    layer.forward(x)
    dx, before = layer.backward(DELTA), buffers(layer)
    x[...] = 0
    layer.forward(5 * X, train=False)
    np.testing.assert_equal(buffers(layer), before)
    assert np.array_equal(layer.backward(DELTA), dx)


def test_auto_falls_back_where_cudnn_is_absent_or_refuses(monkeypatch):
    class Refusing(LikeCudnn):
        def forward(self, plan, job):
            raise BackendError("too tall")

    absent = build("cpu", "auto", 1)
    with pytest.raises(BackendError, match="needs device='cuda'"):
        BatchNormLayer(1, path="cudnn")
    monkeypatch.setattr(darknet, "CUDNN", Refusing())
    refused = build("cpu", "auto", 1)
    assert np.array_equal(absent.forward(X), refused.forward(X))
    assert absent.last_path == refused.last_path == "steps"
    with pytest.raises(BackendError, match="too tall"):
        build("cpu", "cudnn", 1).forward(X)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_results_follow_the_input(dtype):
    layer, x = build("cpu", "steps", 3), LAYOUTS["nhwc"](varied((4, 3, 5, 5), dtype))
    for result in (layer.forward(x), layer.backward(normal(x.shape, dtype))):
        assert (result.dtype, result.strides) == (x.dtype, x.strides)
    assert np.allclose(layer.mean, x.astype(float).mean((0, 2, 3)))


def test_torch_tensors(torch):
    layer, twin = build("cpu", "steps", 1), build("cpu", "steps", 1)
    assert torch.equal(layer.forward(torch.tensor(X)), torch.tensor(twin.forward(X)))
    assert torch.equal(layer.backward(DELTA), torch.tensor(twin.backward(DELTA)))


def test_an_empty_batch_leaves_the_rolling_statistics():
    layer, x = BatchNormLayer(3), np.empty((0, 3, 2), np.float32)
    assert layer.forward(x).shape == layer.backward(x).shape == x.shape
    assert not np.any([layer.rolling_mean, layer.scale_updates])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer: layer.forward(normal((4, 2))), "layer's 1 filters"),
        (lambda layer: layer.forward(X[:1]), "more than one value per channel"),
        (lambda layer: layer.forward(X.astype(float)), "needs dtype='float64'"),
        (lambda layer: layer.forward(X, train="no"), "train must be True or False"),
        (lambda layer: layer.backward(DELTA[:3]), "delta must have x's shape"),
        (lambda layer: BatchNormLayer(0), "filters must be at least 1"),
        (lambda layer: BatchNormLayer(1, path="fast"), "path must be one of"),
        (lambda layer: BatchNormLayer(1, dtype="float16"), "dtype must be one of float32"),
    ],
)
def test_bad_input_changes_nothing(misuse, message):
    layer = build("cpu", "steps", 1)
    layer.forward(X)
    before = buffers(layer)
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(layer)
    np.testing.assert_equal(buffers(layer), before)


@pytest.mark.parametrize("shape", [(2,), (1, 1)])
def test_a_bad_buffer_is_found_before_the_first_step(shape):
    layer = build("cpu", "steps", 1)
    layer.forward(X)
    layer.variance_delta = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match="variance_delta must"):
        layer.backward(DELTA)
    assert not layer.bias_updates.any()


def test_a_copied_layer_works_as_the_original():
    layer, x = BatchNormLayer(3), varied((4, 3, 5))
    layer.forward(x.copy())
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    expected = layer.forward(x.copy()), layer.backward(np.cos(x))
    for each in copies:
        np.testing.assert_array_equal((each.forward(x.copy()), each.backward(np.cos(x))), expected)
        np.testing.assert_array_equal(each.rolling_mean, layer.rolling_mean)
