"""Batch norm goes inside the depthwise convolution that follows it, or `report` says why not."""

import copy

import pytest

from nbnorm import backends

from ...simulator import Simulator
from ...support.layers import ours

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

from nbnorm.torch import eligibility  # noqa: E402
from nbnorm.torch.compiler import backend, convolutions  # noqa: E402

from ...support.compiling import Traced, without_code_generation  # noqa: E402


@pytest.fixture(autouse=True)
def _kernels_on_the_device(device, monkeypatch, no_plans):
    """On the CPU, the simulator stands in for the GPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device == "cpu":
        monkeypatch.setitem(backends.BY_NAME, "cpu", Simulator())
        for module in eligibility, convolutions:
            monkeypatch.setattr(module, "convolves_on", lambda x: x.dtype is not torch.float64)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)
        self.conv = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False)
        self.wide = nn.Conv2d(4, 4, 5, stride=2, padding=2, groups=4, bias=False)
        for parameter in self.norm.parameters():
            nn.init.uniform_(parameter, 0.5, 2)


def block(source, device):
    names = {"torch": torch, "F": F, "checkpoint": torch.utils.checkpoint.checkpoint}
    exec("def forward(self, x):\n w = self.conv.weight\n " + source.replace("\n", "\n "), names)
    model = type("Custom", (Block,), {"forward": names["forward"]})()
    return model.to(device, memory_format=torch.channels_last)


def images(device, shape=(3, 4, 5, 6)):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def step(model, x, run=None):
    y = (model if run is None else run)(x := x.clone().requires_grad_())
    inputs = [x, *model.parameters()]
    dy = torch.linspace(-1, 2, y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
    return y, y.stride(), torch.autograd.grad(y, inputs, dy, allow_unused=True), model.state_dict()


def assert_like_torch(model, x, backend, tolerance=2e-4, **options):
    stock, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, **options)
    assert_close(step(model, x, compiled), step(stock, x), rtol=tolerance, atol=tolerance)


FUSED = {
    "return self.conv(F.relu6(self.norm(x), inplace=True))": "relu6+depthwise",
    "return self.wide(F.silu(self.norm(x))).relu_()": "silu+depthwise",
    "return self.wide(self.norm(x))": "depthwise",
    "return F.conv2d(self.norm(x).relu(), weight=w, padding='same', groups=4)": "relu+depthwise",
    "w = w * 2\nreturn F.conv2d(F.hardswish(self.norm(x)), w, None, 2, 1, 1, 4)": (
        "hardswish+depthwise"
    ),
    "y = self.conv(self.norm(x).relu())\nreturn self.conv(self.norm(y).relu()) + y": (
        "relu+depthwise relu+depthwise"
    ),
    "return checkpoint(lambda x: self.conv(F.silu(F.batch_norm(x, None, None, training=True))), "
    "x, use_reentrant=False)": "silu+depthwise",
}
APART = {
    "y = self.norm(x).relu()\nreturn self.conv(y) + y": "something else reads its input",
    "return self.conv(F.gelu(self.norm(x)))": "only ReLU, ReLU6, SiLU and hardswish",
    "return self.conv(F.relu(self.norm(x) + x))": "an add comes before it",
    "return self.conv(self.norm(x.contiguous()))": "it needs dense",
    "return F.conv2d(self.norm(x), w, self.norm.bias * 2, 1, 1, 1, 4)": "it has a bias",
    "return F.conv2d(self.norm(x), w, None, (1, 2), 1, 1, 4)": "with a stride of 1 or 2",
    "return F.conv2d(self.norm(x), w, None, 1, 0, 1, 4)": "its padding is not half a filter",
    "return F.conv2d(self.norm(x), w, None, 1, 1, 2, 4)": "it is dilated",
    "return F.conv2d(self.norm(x), w * 2, None, 1, 1, 1, 4)": "computed or used after the norm",
    "v = w * 2\ny = self.norm(x)\nv.mul_(3)\nreturn F.conv2d(y, v, None, 1, 1, 1, 4)": (
        "computed or used after the norm"
    ),
    "y = self.norm(x)\nwith torch.no_grad():\n y = self.conv(y)\nreturn y * x": "another mode",
}


@pytest.mark.parametrize("source", FUSED)
def test_what_is_fused(device, source):
    assert_like_torch(block(source, device), images(device), traced := Traced())
    assert " ".join(traced.fused) == FUSED[source]


@pytest.mark.parametrize("source", APART)
def test_what_is_left_apart(device, source):
    model, x = block(source, device), images(device)
    assert APART[source] in " ".join(str(ours.report(model, x)).split())
    assert_like_torch(model, x, traced := Traced())
    assert "depthwise" not in traced.fused[0]


@pytest.mark.parametrize(
    ("side", "dtype", "fused"),
    [(7, "float16", True), (5, "float16", False), (5, "bfloat16", True), (9, "float32", True)],
)
def test_5x5_at_stride_1_is_fused_only_where_it_gains(device, side, dtype, fused):
    model = block("return F.conv2d(self.norm(x), self.wide.weight, None, 1, 2, 1, 4)", device)
    x = images(device, (2, 4, side, side)).to(getattr(torch, dtype))
    _, compiled, _ = ours.report(model.to(x.dtype), x).sections.values()
    assert (compiled["norm"].fused == "depthwise") == fused
    assert ("would gain no time" in compiled["norm"].reason) != fused


def test_dynamic_shapes(device):
    model, traced = block("return self.wide(F.silu(self.norm(x)))", device), Traced()
    for shape in (3, 4, 7, 10), (2, 4, 8, 5), (5, 4, 6, 9):
        assert_like_torch(model, images(device, shape), traced, dynamic=True)
    assert traced.fused == ["silu+depthwise"]


@pytest.mark.parametrize(("dtype", "fused"), [("bfloat16", "silu+depthwise"), ("float32", "silu")])
def test_autocast(device, dtype, fused):
    model, traced = block("return self.conv(F.silu(self.norm(x)))", device), Traced()
    with torch.autocast(device, torch.bfloat16):
        assert_like_torch(model, images(device).to(getattr(torch, dtype)), traced, tolerance=0.1)
    assert traced.fused == [fused]


def test_through_inductor(device):
    model = block("return self.wide(F.silu(self.norm(x * 2))) + 1", device)
    assert_like_torch(
        model, images(device), without_code_generation if device == "cpu" else backend
    )


def by_hand(model, x):
    norm = model.norm
    running = {"running_mean": norm.running_mean, "running_var": norm.running_var}
    norm.num_batches_tracked.add_(1)
    return ours.batch_norm_depthwise(
        x, model.wide.weight, norm.weight, norm.bias, stride=2, activation="silu", **running
    )


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_function(device, channels_last):
    model, x = block("return self.wide(F.silu(self.norm(x)))", device), images(device)
    if not channels_last:
        model, x = model.to(memory_format=torch.contiguous_format), x.contiguous()
    stock = copy.deepcopy(model)
    for _ in range(2):  # on a GPU the second is a replay
        results = step(model, x, lambda x: by_hand(model, x))
        assert_close(results, step(stock, x), rtol=2e-4, atol=2e-4)
        assert ("Depthwise" in results[0].grad_fn.name()) == channels_last


def test_the_function_has_a_second_derivative(device):
    model, x = block("return self.wide(F.silu(self.norm(x)))", device), images(device)
    inputs, results = [x.requires_grad_(), model.wide.weight, *model.norm.parameters()], []
    for y in by_hand(model, x), model(x):
        first = torch.autograd.grad(y.square().mean(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), inputs))
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_the_function_is_fused_when_compiled(device):
    model, traced = block("return x", device), Traced()
    torch.compile(by_hand, backend=traced, fullgraph=True)(model, images(device))
    assert traced.fused == ["silu+depthwise"]


@pytest.mark.parametrize("compiled", [True, False])
def test_the_filters_may_change_before_the_backward_under_autocast(device, compiled):
    source = "y = self.wide(F.silu(self.norm(x)))\nwith torch.no_grad():\n self.wide.weight.zero_()"
    model, x = block(f"{source}\nreturn y", device), images(device).bfloat16()

    def then_changed(x):
        y = by_hand(model, x)
        model.wide.weight.detach().zero_()
        return y

    with torch.autocast(device, torch.bfloat16):
        expected = step(copy.deepcopy(model), x)
        run = torch.compile(model, backend=Traced()) if compiled else then_changed
        assert_close(step(model, x, run), expected, rtol=0.1, atol=0.1)


def test_a_differentiable_backward_far_from_zero(device):
    model, x = block("return x", device), images(device) + 1e6
    y, inputs = by_hand(model, x.requires_grad_()), [x, model.wide.weight]
    dy = torch.randn_like(y)
    differentiable = torch.autograd.grad(y, inputs, dy, create_graph=True)
    assert_close(differentiable, torch.autograd.grad(y, inputs, dy), rtol=1e-4, atol=1e-4)


def test_a_stride_that_is_a_list(device):
    x, filters = images(device).requires_grad_(), torch.ones(4, 1, 3, 3, device=device)
    mean, variance = torch.zeros(4, device=device), torch.ones(4, device=device)
    y = ours.batch_norm_depthwise(
        x, filters, stride=[2, 2], running_mean=mean, running_var=variance
    )
    assert "Depthwise" in y.grad_fn.name()
    assert_close(mean, 0.1 * x.mean((0, 2, 3)))


BAD = {
    "stride must be at least 1": {"stride": 0},
    "stride must be an integer": {"stride": 1.0},
    r"x must have shape \(N, C, H, W\)": {"x": torch.ones(4, 4, 6)},
    "filters must be a tensor of floats, got NoneType": {"filters": None},
    "floats, got torch.int64": {"filters": torch.ones(4, 1, 3, 3, dtype=torch.int64)},
    r"filters must have shape \(4, 1, K, K\)": {"filters": torch.ones(4, 4, 3, 3)},
    "activation must be one of": {"activation": "foo"},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_writes_nothing(device, message):
    running = {name: torch.ones(4, device=device) for name in ("running_mean", "running_var")}
    usual = {"x": images(device), "filters": torch.ones(4, 1, 3, 3, device=device)}
    with pytest.raises((TypeError, ValueError), match=message):
        ours.batch_norm_depthwise(**(usual | running | BAD[message]))
    assert all((each == 1).all() for each in running.values())
