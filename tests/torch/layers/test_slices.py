"""Slices of channels, and gradients in another layout, as networks that concatenate have them."""

import copy

import pytest

from ...support.layers import channels_last, ours

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from nbnorm.torch.ops.layouts import is_channels_last  # noqa: E402

from ...support.compiling import Traced  # noqa: E402

LAYERS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True),
}
ARRANGE = {"nchw": torch.Tensor.contiguous, "nhwc": channels_last}


def step(layer, x, dy):
    y = layer(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)


def slices(layout, device, dy_layout):
    x, dy = (torch.randn(5, channels, 4, 6, device=device) for channels in (16, 24))
    return ARRANGE[layout](x)[:, 8:], ARRANGE[dy_layout](dy)[:, 8:16]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", ARRANGE)
@pytest.mark.parametrize("norm", LAYERS)
def test_the_result_is_torchs_and_keeps_the_layout(device, norm, layout, compiled):
    exact = LAYERS[norm]().to(device)
    layer = ours.convert(copy.deepcopy(exact), norms="all")
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, backend=Traced(), fullgraph=True, dynamic=True)
    for dy_layout in *ARRANGE, *ARRANGE:  # on a GPU the last two are replays
        x, dy = slices(layout, device, dy_layout)
        results = step(layer, x, dy)
        expected = step(exact.double(), x.double().contiguous(), dy.double().contiguous())
        assert_close(results, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
        assert results[0].stride() == ARRANGE[layout](x).stride()


@pytest.mark.gpu
@pytest.mark.parametrize("dy_layout", ARRANGE)
@pytest.mark.parametrize("layout", ARRANGE)
@pytest.mark.parametrize("norm", LAYERS)
def test_neither_torch_nor_cupy_copies_them(norm, layout, dy_layout, monkeypatch, no_plans):
    monkeypatch.delattr("nbnorm.kernels.tensor.context.ExecutionContext.copy")
    layer = ours.convert(LAYERS[norm]().cuda(), norms="all")
    x, dy = slices(layout, "cuda", dy_layout)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step(layer, x, dy)
    names = {event.name for event in profiler.events()}
    assert "NbnormBatchNormBackward" in names
    assert "aten::copy_" not in names


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda x: x, True),
        (lambda x: x[:, 2:5], True),
        (lambda x: x[:1, 2:5], True),
        (lambda x: x[:, ::2], False),
        (lambda x: x[:, 2:5, :, 1:], False),
        (lambda x: x[::2], False),
        (lambda x: x[:, 2:5, :1, :1], False),
        (lambda x: x.contiguous()[:, 2:5], False),
        (lambda x: x[:1, :, :1, :1].expand(x.shape), False),
    ],
)
def test_what_counts_as_channels_last(view, expected):
    assert is_channels_last(view(channels_last(torch.zeros(4, 6, 3, 5)))) == expected
