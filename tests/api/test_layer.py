"""`BatchNorm`, its conventions and its state."""

import numpy as np
import pytest

import nbnorm
from nbnorm import BatchNorm
from nbnorm.testing import reference
from nbnorm.testing.arrays.transfer import to_device, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import DTYPES, assert_within_tolerance, normal, varied

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
X = np.array([[1.0], [2], [3], [4]])  # mean 2.5; the squared deviations add up to 5
BY_HAND = {  # eps, the normalizing variance, and the running mean and variance after one step
    "pytorch": (1e-5, 5 / 4, 0.25, 0.9 + 0.1 * 5 / 3),
    "darknet": (1e-5, 5 / 3, 0.025, 0.01 * 5 / 3),
    "theano": (1e-4, 5 / 4, 0.25, 0.9 + 0.1 * 5 / 3),
    "chainer": (2e-5, 5 / 4, 0.25, 0.9 + 0.1 * 5 / 3),
    "onnx": (1e-5, 5 / 4, 0.25, 0.9 + 0.1 * 5 / 4),
}


def put(array, device):
    return array if device == "cpu" else to_device(array)


def trained(device="cpu", **options):
    layer = BatchNorm(3, device=device, **options)
    state = {"weight": [2, -1, 0.5], "bias": [1, 2, 3]}
    layer.load_state_dict(layer.state_dict() | state)
    layer.forward(put(varied((4, 3, 5)), device))
    return layer


@pytest.mark.parametrize("convention", BY_HAND)
@pytest.mark.parametrize("device", DEVICES)
def test_a_convention(device, convention):
    eps, variance, running_mean, running_var = BY_HAND[convention]
    layer = BatchNorm(1, device=device, convention=convention, dtype="float64")
    y, _ = layer.forward(put(X, device))
    assert to_host(y) == pytest.approx((X - 2.5) / np.sqrt(variance + eps), rel=1e-11)
    y, _ = layer.eval().forward(put(X, device))
    assert to_host(y) == pytest.approx((X - running_mean) / np.sqrt(running_var + eps), rel=1e-11)
    state = [array.item() for array in layer.state_dict().values()]
    assert state == pytest.approx([1, 0, running_mean, running_var, 1], rel=1e-11)


def test_the_darknet_convention_tracks_darknets_layer():
    layer, original = BatchNorm(3, convention="darknet"), nbnorm.darknet.BatchNormLayer(3)
    for seed in range(3):
        x = varied((4, 3, 5), seed=seed)
        assert np.allclose(layer.forward(x)[0], original.forward(x), atol=2e-5)
    assert np.allclose(layer.running_var, original.rolling_variance)


def test_options_beat_the_convention_and_a_call_beats_both():
    own = nbnorm.Convention(eps=0.75, momentum=1.0, initial_variance=7)
    layer = BatchNorm(1, convention=own, momentum=0.5, running_ddof=0)
    assert layer.forward(X)[1].invstd == pytest.approx(2**-0.5)
    assert layer.running_var == pytest.approx((7 + 5 / 4) / 2)
    out = np.empty_like(X)
    y, saved = layer.forward(X, eps=2.75, out=out)
    assert (y is out, saved.invstd[0], layer.options["eps"]) == (True, 0.5, 0.75)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cumulative_average_and_its_reset(device):
    layer = BatchNorm(1, device=device, momentum=None)
    for _ in range(2):
        for batch_mean, running_mean in [(1, 1), (2, 1.5), (6, 3)]:
            layer.forward(put(X - 2.5 + batch_mean, device))
            assert to_host(layer.running_mean) == pytest.approx(running_mean)
        layer.reset_running_stats()


def test_resets():
    layer = trained(convention="darknet")
    weight = layer.weight
    layer.reset_running_stats()
    assert (weight[0], layer.running_var[0], layer.num_batches_tracked) == (2, 0, 0)
    layer.reset_parameters()
    np.testing.assert_equal(layer.state_dict(), BatchNorm(3, convention="darknet").state_dict())
    assert layer.weight is weight


@pytest.mark.parametrize(
    ("features", "options", "axes"),
    [
        (5, {"channel_axis": -1}, 3),
        ((3, 4, 5), {}, (1, 2, 3)),
        (15, {"channel_axis": (1, 3)}, (1, 3)),
    ],
)
def test_channel_axes(features, options, axes):
    layer, x, dy = (
        BatchNorm(features, **options),
        varied((6, 3, 4, 5)),
        normal((6, 3, 4, 5), seed=2),
    )
    exact = reference.forward(x, channel_axis=axes)
    y, saved = layer.forward(x)
    gradients = layer.backward(dy, saved)
    assert np.allclose(y, exact.y, atol=2e-5)
    assert np.allclose(gradients.dx, reference.backward(dy, exact).dx, atol=2e-5)
    assert gradients.dweight.shape == layer.running_mean.shape == layer.shape


def test_the_backward_follows_the_forwards_mode():
    layer = BatchNorm(1).eval()
    layer.weight[...], layer.running_var[...] = 2, 4
    _, saved = layer.forward(X)
    assert layer.train().backward(np.ones_like(X), saved).dx == pytest.approx(0.99999875, abs=1e-8)


def test_a_bare_layer_uses_the_batch_even_in_evaluation():
    layer = BatchNorm(1, affine=False, track_running_stats=False, momentum=None).eval()
    y, saved = layer.forward(X)
    assert y == pytest.approx((X - 2.5) / np.sqrt(1.25 + 1e-5))
    assert (layer.state_dict(), layer.backward(X, saved).dweight) == ({}, None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", DEVICES)
def test_the_state_round_trips_through_savez(tmp_path, device, dtype):
    layer, fresh = trained(device, dtype=dtype), BatchNorm(3, device=device, dtype=dtype)
    np.savez(tmp_path / "state.npz", **layer.state_dict("bn1."), other=np.ones(2))
    with np.load(tmp_path / "state.npz") as state:
        fresh.load_state_dict(state, "bn1.")
    for name in layer.state_dict():
        assert to_host(getattr(fresh, name)).tobytes() == to_host(getattr(layer, name)).tobytes()


def test_the_state_is_a_copy():
    layer = trained()
    layer.state_dict()["weight"][...] = 0
    assert layer.weight.all()


@pytest.mark.parametrize("device", DEVICES)
def test_it_takes_over_from_pytorch_and_hands_back(torch, device):
    theirs, ours = (
        torch.nn.BatchNorm1d(3, momentum=None),
        BatchNorm(3, device=device, momentum=None),
    )
    torch.nn.init.uniform_(theirs.weight, 1, 2)
    theirs(torch.tensor(varied((4, 3, 5))))
    ours.load_state_dict({k: v.to(device) for k, v in theirs.state_dict(keep_vars=True).items()})
    x = torch.tensor(varied((4, 3, 5), seed=2))
    for mode in (True, False):
        y, _ = ours.train(mode).forward(x.to(device))
        torch.testing.assert_close(y.cpu(), theirs.train(mode)(x))
    state = {name: torch.as_tensor(array) for name, array in ours.state_dict().items()}
    torch.testing.assert_close(state, dict(theirs.state_dict()))
    ours.load_state_dict(theirs.bfloat16().state_dict())
    assert ours.state_dict()["weight"].tolist() == theirs.weight.tolist()


def test_a_checkpoint_from_before_the_counter():
    layer = trained()
    state = layer.state_dict()
    del state["num_batches_tracked"]
    layer.load_state_dict(state | {"weight": np.full((1, 3, 1, 1), 7)})
    assert (layer.num_batches_tracked, layer.weight.tolist()) == (0, [7, 7, 7])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"running_var": None}, r"missing \['running_var'\]"),
        ({"gamma": np.ones(3)}, r"unexpected \['gamma'\]"),
        ({"running_var": np.ones(4)}, r"'running_var'\] must have shape \(3,\), got \(4,\)"),
        ({"running_var": np.ones(3, complex)}, "must hold real numbers"),
        ({"running_var": np.full(3, 1e300)}, "must fit in float32"),
        ({"num_batches_tracked": 1.5}, "must hold an integer"),
        ({"num_batches_tracked": -1}, "must be at least 0"),
    ],
)
def test_a_bad_state_loads_nothing(change, message):
    layer = trained()
    before, state = layer.state_dict(), BatchNorm(3).state_dict() | change
    with pytest.raises((TypeError, ValueError), match=message):
        layer.load_state_dict({name: value for name, value in state.items() if value is not None})
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: BatchNorm(0), "num_features must be at least 1"),
        (lambda: BatchNorm(2.0), "num_features must be an integer"),
        (lambda: BatchNorm(1, device="gpu"), "device must be 'cpu', 'cuda'"),
        (lambda: BatchNorm(1, dtype="int32"), "dtype must be one of"),
        (lambda: BatchNorm(1, convention="caffe"), "convention must be 'pytorch', 'darknet'"),
        (lambda: BatchNorm(1, convention="theano", eps=1e-6), "eps must be .* at least 1e-05"),
        (lambda: BatchNorm(1, decay=0.9), "must be one of momentum, .* got 'decay'"),
        (lambda: BatchNorm(1, out=X), "got 'out'"),
        (lambda: BatchNorm(1, momentum="0.1"), "momentum must be a number"),
        (lambda: BatchNorm(1).forward(X, training=False), "got 'training'"),
        (lambda: BatchNorm(2, affine=False).forward(X), r"layer's \(2,\) channels"),
        (lambda: BatchNorm((2, 3)).forward(normal((4, 3, 2))), r"layer's \(2, 3\) channels"),
        (lambda: BatchNorm(1).load_state_dict("state.npz"), "state must be a mapping"),
    ],
)
def test_bad_arguments(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual"), [("mish", False), ("leaky_relu", True)])
@pytest.mark.parametrize("device", DEVICES)
def test_an_activation_and_a_residual(device, activation, residual, training):
    fusion = {"activation": activation, "negative_slope": 0.3}
    case = Case.around(varied((6, 3, 5)), residual=residual, training=training, **fusion)
    layer = BatchNorm(3, device=device, **fusion).train(training)
    running = ("running_mean", "running_var")
    layer.load_state_dict({name: getattr(case, name) for name in ("weight", "bias", *running)})
    added = put(case.residual, device) if residual else None
    y, saved = layer.forward(put(case.x, device), residual=added)
    grads = layer.backward(put(case.dy, device), saved)
    results = {"y": y, "mean": saved.mean, "invstd": saved.invstd}
    results |= {name: getattr(layer, name) for name in running}
    results |= {name: getattr(grads, name) for name in ("dx", "dweight", "dbias", "dresidual")}
    assert (grads.dresidual is not None) == residual
    assert_within_tolerance(
        case, {name: to_host(a) for name, a in results.items() if a is not None}
    )


def test_a_bad_fusion_leaves_the_layer_as_it_was():
    with pytest.raises(ValueError, match=r"activation must be one of.*got 'tanh'"):
        BatchNorm(1, activation="tanh")
    with pytest.raises(TypeError, match="got 'residual'"):
        BatchNorm(1, residual=X)
    layer = BatchNorm(1, activation="silu")
    with pytest.raises(ValueError, match="with a residual, got 'silu'"):
        layer.forward(X, residual=X)
    assert layer.num_batches_tracked == 0
