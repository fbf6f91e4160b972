"""The group and instance norm layers give torch's values, in x's dtype and layout."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest

from ...support.layers import (
    LAYERS,
    SHAPE,
    TRACKING,
    assert_same_step,
    channels_last,
    on_our_kernels,
    ours,
)
from ...support.models import import_torchvision
from ...support.observers import OBSERVERS, Passing, checkpointed_gradients

torch = pytest.importorskip("torch")
torchvision = import_torchvision()
timm = pytest.importorskip("timm.layers")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:torch's .* norm ran")

WIDE = (2, 24, 5, 3)
NORMS = [partial(nn.GroupNorm, 2), partial(nn.InstanceNorm2d, **TRACKING)]


def pair(stock, **options):
    """A converted copy, and the stock model in float64."""
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 2)
    return ours.convert(copy.deepcopy(stock), norms="all", **options), stock.double()


def bottleneck(norm):
    shortcut = nn.Sequential(nn.Conv2d(24, 24, 1), norm(24))
    return torchvision.models.resnet.Bottleneck(24, 6, downsample=shortcut, norm_layer=norm)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_a_step(device, name, lay_out, training):
    layer, exact = pair(LAYERS[name]().train(training))
    x = lay_out(torch.randn(SHAPE, device=device))
    y, *_ = assert_same_step(layer.to(device), exact, x)
    assert y.stride() == x.stride()
    assert on_our_kernels(y)


def test_each_step_counts_as_a_write_to_the_running_statistics(device):
    layer, x = pair(LAYERS["tracking"]())[0].to(device), torch.randn(SHAPE, device=device)
    for training in True, True, False, False:  # a GPU replays the second of each
        before = [each._version for each in layer.buffers()]
        layer.train(training)(x)
        after = [each._version for each in layer.buffers()]
        assert [a > b for a, b in zip(after, before, strict=True)] == [training, training, False]


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_repeated_call_is_replayed(name):
    model, exact = pair(nn.Sequential(LAYERS[name](), nn.SiLU()), fuse=True)
    inputs = [lay_out(torch.randn(SHAPE).cuda()) for lay_out in (torch.clone, channels_last)]
    for x in inputs:
        assert_same_step(model.cuda(), exact, x, 1e-4)
    with mock.patch.multiple("nbnorm.torch.ops.launches", run_forward=None, run_backward=None):
        for x in inputs:
            y, *_ = assert_same_step(model, exact, x, 1e-4)
            assert on_our_kernels(y)
            assert y.stride() == x.stride()


@pytest.mark.parametrize("name", ["group", "tracking"])
def test_dtype_and_layout_do_not_depend_on_whose_kernels_run(device, name):
    layer = pair(LAYERS[name]())[0].to(device)
    x = torch.randn(SHAPE, device=device, dtype=torch.bfloat16)
    for given in x, channels_last(x), x.transpose(2, 3), channels_last(x)[:, :, ::2]:
        with torch.autocast(device, torch.bfloat16):
            y = layer(given)
            with Passing():
                torchs = layer(given)
        assert not on_our_kernels(torchs)
        assert (y.dtype, y.stride()) == (x.dtype, torchs.stride())
        assert_close(y, torchs, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("name", ["group", "tracking"])
def test_torchs_kernels_give_the_right_gradient_for_one_channels_last_sample(name):
    layer, exact = pair(LAYERS[name]())
    with Passing():
        assert_same_step(layer, exact, channels_last(torch.randn(1, *SHAPE[1:])))


def test_only_the_norms_that_are_asked_for_are_converted():
    def converted(**options):
        model = nn.Sequential(nn.BatchNorm1d(6), nn.GroupNorm(2, 6), nn.InstanceNorm1d(6))
        kinds = list(map(type, model))
        changed = [
            type(a) is not b for a, b in zip(ours.convert(model, **options), kinds, strict=True)
        ]
        assert list(map(type, ours.revert(model))) == kinds
        return changed

    assert converted() == [True, False, False]
    assert converted(norms="group") == [False, True, False]
    assert converted(norms=("batch", "instance")) == [True, False, True]
    assert converted(norms="all") == converted(norms="all", sync=True) == [True, True, True]


@pytest.mark.parametrize(
    "options", [{"norms": "layer"}, {"norms": ()}, {"norms": "group", "sync": True}], ids=str
)
def test_a_wrong_choice_of_norms_changes_nothing(options):
    with pytest.raises(ValueError, match="norms"):
        ours.convert(layer := nn.GroupNorm(2, 6), **options)
    assert type(layer) is nn.GroupNorm


@pytest.mark.parametrize("norm", [*NORMS, partial(timm.GroupNorm, num_groups=2)])
def test_a_residual_block_is_fused(device, norm):
    model, exact = pair(bottleneck(norm), fuse=True)
    assert ours.fusions(model) == {"bn1": "relu", "bn2": "relu", "bn3": "add+relu"}
    x = channels_last(torch.randn(WIDE)).to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        y, *_ = assert_same_step(model.to(device), exact, x, 2e-4)
    assert on_our_kernels(y)
    assert ours.fusions(pickle.loads(pickle.dumps(model))) == ours.fusions(model)


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (partial(timm.GroupNormAct, 6, 2, act_layer=nn.SiLU), {"": "silu"}),
        (partial(timm.GroupNorm1Act, 6), {"": "relu"}),
        (partial(timm.GroupNormAct, 6, 2, apply_act=False), {}),
        (partial(timm.GroupNorm, 6, 3), {}),
    ],
)
def test_timms_layers(make, fused):
    layer, exact = pair(make(), fuse=True)
    layer, x = pickle.loads(pickle.dumps(layer)), torch.randn(SHAPE)
    assert ours.fusions(layer) == fused
    assert on_our_kernels(assert_same_step(layer, exact, x)[0])
    with Passing():
        assert not on_our_kernels(assert_same_step(layer, exact, x)[0])
    layer._fast_norm = True
    assert not on_our_kernels(assert_same_step(layer, exact, x)[0])
    assert type(ours.revert(layer)) is type(exact)


@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [
        ("group", nn.GroupNorm, "forward"),
        ("group", F, "group_norm"),
        ("group", torch, "group_norm"),
        ("instance", nn.InstanceNorm2d.__base__, "forward"),
        ("instance", nn.InstanceNorm2d, "_apply_instance_norm"),
        ("instance", F, "instance_norm"),
        ("instance", torch, "instance_norm"),
    ],
)
def test_a_patch_runs(name, owner, attribute):
    model, _ = pair(nn.Sequential(LAYERS[name](), nn.ReLU()), fuse=True)
    x = torch.randn(SHAPE, requires_grad=True)
    assert on_our_kernels(model(x))
    with mock.patch.object(owner, attribute, return_value=(seven := torch.full(SHAPE, 7))):
        assert_close(model(x), seven)  # in its own dtype too
    assert on_our_kernels(model(x))


def test_a_subclass_keeps_what_it_overrides():
    class Halved(nn.InstanceNorm2d):
        def _apply_instance_norm(self, input):
            return super()._apply_instance_norm(input) / 2

    class Negated(nn.InstanceNorm2d):
        def _handle_no_batch_input(self, input):
            return -super()._handle_no_batch_input(input)

    class InFloat32(nn.GroupNorm):
        def forward(self, x):
            return super().forward(x.float()).type(x.dtype)

    assert_same_step(*pair(nn.Sequential(Halved(6), nn.ReLU()), fuse=True), torch.randn(SHAPE))
    assert_same_step(*pair(Negated(6)), torch.randn(SHAPE[1:]))
    with pytest.warns(UserWarning, match="none of this model's 1 group norm layers"):
        assert type(ours.convert(InFloat32(2, 6), norms="all")) is InFloat32


def outcome(layer, x):
    try:
        return layer(x)
    except (RuntimeError, ValueError, IndexError) as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "shape",
    [(1, 6, 1), (2, 6, 1), (2, 6, 1, 1), (0, 6, 2, 2), (6,), (6, 5, 3), (2, 4, 3, 3)],
    ids=str,
)
@pytest.mark.parametrize("make", [partial(nn.GroupNorm, 6, 6), LAYERS["tracking"]])
@pytest.mark.filterwarnings("ignore:input's size")
def test_odd_inputs_end_as_in_torch(make, shape):
    layer, exact = pair(make())
    x = torch.randn(shape, dtype=torch.float64)
    got, expected = outcome(layer.double(), x), outcome(exact, x)
    if isinstance(expected, tuple):
        assert got == expected
    else:
        assert_close(got, expected)


@pytest.mark.parametrize("activation", [None, "silu", "leaky_relu"])
@pytest.mark.parametrize("norm", ["group", "instance"])
def test_first_and_second_derivatives(norm, activation):
    def function(x, weight, bias, residual=None):
        call = partial(ours.group_norm, x, 2) if norm == "group" else partial(ours.instance_norm, x)
        return call(weight=weight, bias=bias, activation=activation, residual=residual)

    shapes = [(2, 4, 3), 4, 4] + [(2, 4, 3)] * (activation == "leaky_relu")
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert on_our_kernels(function(*inputs))
    assert torch.autograd.gradcheck(
        function, inputs, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("observed_runs", [[0], [1]], ids=str)
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("norm", NORMS)
def test_one_run_of_a_checkpoint_is_observed(norm, observer, observed_runs):
    model, exact = pair(bottleneck(norm), fuse=True)
    x = torch.randn(WIDE, dtype=torch.float64)
    run = partial(
        checkpointed_gradients,
        reentrant=False,
        observe=OBSERVERS[observer],
        observed_runs=observed_runs,
    )
    assert_close(run(model.double(), channels_last(x)), run(exact, x))


@pytest.mark.parametrize("name", ["group", "instance"])
def test_tracers_and_transforms_get_torchs_operator(name):
    model, exact = pair(nn.Sequential(LAYERS[name](), nn.SiLU()), fuse=True)
    x = channels_last(torch.randn(SHAPE))
    expected = exact(x.double()).float()
    for other in (
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.export.export(model, (x,)).module(),
        torch.fx.symbolic_trace(model),
    ):
        assert_close(y := other(x), expected)
        assert y.stride() == x.stride()
    assert_close(torch.vmap(model)(x.contiguous()[:, None])[:, 0], expected)


def test_the_report_says_what_each_did(device):
    model, _ = pair(nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU(), nn.InstanceNorm2d(6)), fuse=True)
    model.append(nn.GroupNorm(2, 6)).to(device)
    layers = ours.report(model, torch.randn(SHAPE, device=device)).layers
    assert [(each.ours, each.fused) for each in layers.values()] == [(1, "silu"), (1, ""), (0, "")]
    assert 'norms="all"' in layers["3"].cure


@pytest.mark.filterwarnings("error:.* stays unsynchronised")
def test_a_warning_that_is_an_error_leaves_no_layer_converted():
    model = nn.Sequential(nn.GroupNorm(2, 6), nn.BatchNorm2d(6), nn.LazyBatchNorm2d())
    kinds = list(map(type, model))
    with pytest.raises(UserWarning, match="2 stays unsynchronised"):
        ours.convert(model, norms="all", sync=True)
    assert list(map(type, model)) == kinds
