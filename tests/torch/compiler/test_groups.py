"""`backend="nbnorm"` takes converted group and instance norms, and stock ones if none can tell."""

import copy
import re
from functools import partial
from unittest import mock

import pytest

from ...support.blocks import Block
from ...support.layers import LAYERS, SHAPE, assert_same_step, channels_last, ours
from ...support.models import import_torchvision

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
import_torchvision()
timm = pytest.importorskip("timm.layers")

from nbnorm.torch.compiler import backend, calls  # noqa: E402

from ...support.compiling import Traced, block_with, with_exact_twin  # noqa: E402


def with_norms(block, name):
    block.bn1, block.bn2 = LAYERS[name](), LAYERS[name]()
    return block


def compiled(model, **options):
    return torch.compile(model, backend=(traced := Traced()), fullgraph=True, **options), traced


@pytest.mark.parametrize(
    ("name", "lay_out"),
    [("group", torch.clone), ("group", channels_last), ("tracking", channels_last)],
)
def test_a_converted_block_with_dynamic_shapes(device, name, lay_out):
    model, exact = with_exact_twin(with_norms(Block(), name), device)
    model, traced = compiled(ours.convert(model, norms="all", fuse=True), dynamic=True)
    x = lay_out(torch.randn(SHAPE, device=device))
    assert assert_same_step(model, exact, x, 1e-4)[0].stride() == x.stride()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(model, exact, lay_out(torch.randn(7, 6, 2, 9, device=device)), 1e-4)
    assert traced.fused == ["relu", "add+relu"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_taken_where_it_uses_the_inputs_statistics(device, mode):
    layers = timm.GroupNormAct(6, 2), LAYERS["instance"](), nn.SiLU(), LAYERS["tracking"]()
    model, exact = with_exact_twin(nn.Sequential(*layers).eval(), device)
    model, traced = compiled(ours.convert(model, norms="all", fuse=True))
    x = channels_last(torch.randn(SHAPE))
    with mode():
        y = model(x.to(device))
    assert_close(y.cpu(), exact(x.double()).float(), rtol=1e-4, atol=1e-4)
    assert (y.stride(), traced.fused) == (x.stride(), ["relu", "silu", "left"])


@pytest.mark.parametrize(
    ("source", "fused"),
    [
        ("return checkpoint(self.residual, x, use_reentrant=False)", ["relu", "add+relu"]),
        ("return self.act(self.bn1(x.mT)).view(-1).view_as(x) * self.bn2(x)", ["relu", "nothing"]),
        ("return F.silu(self.bn1(x)) + F.mish(self.bn2(x[:, :, :1]))", ["silu", "mish"]),
        ("return torch.vmap(self.residual)(x[None])[0]", ["left", "left"]),
    ],
)
def test_other_callers_of_a_converted_layer(device, source, fused):
    model, exact = with_exact_twin(with_norms(block_with(source), "group"), device)
    model, traced = compiled(ours.convert(model, norms="all"))
    assert_same_step(model, exact, torch.randn(SHAPE, device=device), 1e-4)
    assert sorted(traced.fused) == sorted(fused)


@pytest.mark.parametrize(
    ("shape", "groups", "outcome"),
    [
        ((1, 8, 4, 4), 2, "left"),
        ((1, 8, 129, 128), 2, "nothing"),
        ((2, 8, 4, 4), 2, "nothing"),
        ((5, 16), 2, "nothing"),
        ((5, 12), 2, "left"),
        ((5, 12, 1, 1), 2, "left"),
        ((5, 4096), 1, "left"),
    ],
)
def test_shapes_on_which_inductor_is_faster_are_left_to_it(
    device, monkeypatch, shape, groups, outcome
):
    if device == "cpu":
        monkeypatch.setattr(calls, "is_tuned_for", lambda x: True)
    model, exact = with_exact_twin(nn.Sequential(nn.GroupNorm(groups, shape[1])), device)
    model, traced = compiled(ours.convert(model, norms="all"), dynamic=False)
    assert_same_step(model, exact, torch.randn(shape, device=device), 1e-3)
    assert traced.fused == [outcome]


def test_the_functions_keep_dtype_and_layout_under_autocast(device):
    def function(x):
        y = ours.group_norm(x, 3, activation="silu")
        return ours.instance_norm(y, activation="relu", residual=x)

    x = channels_last(torch.randn(SHAPE, device=device, dtype=torch.float16))
    model, traced = compiled(function)
    with torch.autocast(device, torch.float16):
        assert_close(model(x), function(x), check_stride=True)
    assert traced.fused == ["silu", "add+relu"]


def test_a_group_of_one_value_and_a_patch_are_left():
    function, traced = compiled(lambda x: ours.group_norm(x, 6))
    assert_close(function(x := torch.randn(4, 6)), F.group_norm(x, 6), atol=1e-3, rtol=0)
    with mock.patch.object(nn.GroupNorm, "forward", lambda layer, x: x):
        function(torch.randn(SHAPE))
    assert traced.fused == ["left", "left"]


@pytest.fixture
def _autocast_as_on_cuda():
    """There group norm gives a contiguous float32 result."""

    def group_norm(x, *others):
        with torch.autocast("cpu", enabled=False):
            return torch.group_norm(x.float().contiguous(), *others)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("group_norm", group_norm, "AutocastCPU")
        yield


# What becomes of a group norm, whose dtype and layout differ, and of an instance norm.
READERS = {
    "return self.conv(F.dropout(F.silu(y), 0.0))": "silu silu",
    "return self.conv(torch.cat([y.relu_(), x], 2))": "relu relu",
    "return self.conv(F.max_pool2d(y.relu_(), 2))": "left relu",
    "y = F.conv2d(y, self.conv.weight[:1].contiguous())\n"
    "return F.conv_transpose2d(y, self.conv.weight[:1].contiguous()).view(-1)": "left left",
    "return F.linear(y.movedim(1, -1), self.conv.weight[:, :, 0, 0])": "nothing nothing",
    "return self.conv(F.relu(y + x))": "left add+relu",
    "return self.conv(F.silu(y)) * self.conv(y)": "left nothing",
    "with torch.autocast(x.device.type, enabled=False):\n"
    " return F.conv2d(y, self.conv.weight.to(y.dtype))": "left nothing",
    "return F.conv2d(y, self.conv.weight.contiguous())": "left left",
    "return self.conv(y) + y.view(-1)[1]": "left left",
    "return F.relu(y)": "left left",
}


@pytest.mark.usefixtures("_autocast_as_on_cuda")
@pytest.mark.parametrize("name", ["group", "instance"])
@pytest.mark.parametrize("source", READERS)
def test_a_stock_layer_is_taken_only_if_no_reader_can_tell(device, source, name):
    stock = with_norms(block_with(f"y = self.bn1(x)\n{source}"), name)
    stock.conv = nn.Conv2d(6, 6, 3, padding=1)
    stock.to(device, memory_format=torch.channels_last)
    model, traced = compiled(copy.deepcopy(stock))
    x = channels_last(torch.randn(SHAPE).to(device, torch.float16)).requires_grad_()
    with torch.autocast(device, torch.float16):
        got, expected = model(x), stock(x)
    assert_close(got, expected, check_stride=True, rtol=4e-3, atol=4e-3)
    gradients = (torch.autograd.grad(y, x, expected.detach()) for y in (got, expected))
    assert_close(*gradients, rtol=1e-2, atol=1e-2)
    assert traced.fused == [READERS[source].split()[name == "instance"]]


@pytest.mark.usefixtures("_autocast_as_on_cuda")
@pytest.mark.parametrize("name", ["group", "instance"])
def test_a_stock_layers_input_may_be_changed_afterwards(name):
    source = "h = 2 * x\nh += self.conv(F.relu(self.bn1(h)))\nreturn h"
    stock = with_norms(block_with(source), name)
    stock.conv = nn.Conv2d(6, 6, 3, padding=1)
    model, traced = compiled(stock.to(memory_format=torch.channels_last))
    x = channels_last(torch.randn(SHAPE).half()).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        results = model(x), stock(x)
    assert_close(*(torch.autograd.grad(y, x, x) for y in results), rtol=1e-2, atol=1e-2)
    assert traced.fused == ["left"]


@pytest.mark.gpu
def test_inductor_adds_no_copies_round_converted_layers():
    from torch._inductor.utils import run_and_get_code

    conv = partial(nn.Conv3d, 6, 6, 3, padding=1, bias=False)
    layers = conv(), nn.GroupNorm(2, 6), nn.SiLU(), conv(), nn.InstanceNorm3d(6), nn.ReLU(), conv()
    model, exact = with_exact_twin(nn.Sequential(*layers), "cuda")
    ours.convert(model.to(memory_format=torch.channels_last_3d), norms="all")
    model = torch.compile(model, backend=backend, options={"fx_graph_cache": False})
    x = channels_last(torch.randn(2, 6, 3, 4, 5, device="cuda"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _, codes = run_and_get_code(assert_same_step, model, exact, x, 1e-3)
    assert [len(re.findall(r"= torch\.ops\.nbnorm\.", code)) for code in codes] == [2, 2]
    assert "async_compile.triton" not in codes[0]
