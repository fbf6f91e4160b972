"""In a compiled graph the running statistics are read, copied and changed as in eager PyTorch."""

import copy
from collections import OrderedDict
from functools import partial

import pytest

from ...support.layers import SHAPE, channels_last, ours

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

from nbnorm.torch.compiler import backend  # noqa: E402

from ...support.compiling import Traced, block_with, without_code_generation  # noqa: E402

BUFFERS = "running_mean", "running_var", "num_batches_tracked"


def steps(model, device, forwards=1, backward=True):
    """Two steps' results, which are compared only after both."""
    torch.manual_seed(0)
    seen = []
    for _ in range(2):
        xs = [(torch.randn(SHAPE) + 3).to(device).requires_grad_() for _ in range(forwards)]
        outputs = [model(x) for x in xs]
        loss = sum(y.sin().sum() for y, *_ in outputs)
        seen += (
            outputs,
            backward and torch.autograd.grad(loss, xs),
            copy.deepcopy([*model.buffers()]),
        )
    return seen


def assert_like_eager(source, device, compiler=without_code_generation, eager=None, **options):
    model = block_with(source).to(device)
    expected = steps(block_with(eager or source).to(device), device, **options)
    got = steps(torch.compile(model, backend=compiler, fullgraph=True), device, **options)
    assert_close(got, expected, rtol=1e-4, atol=1e-4)


def for_each_buffer(line):
    return "\n".join(line.format(name) for name in BUFFERS)


COPIES = (
    "kept = []\ny = self.act(self.bn1(x))\n"
    + for_each_buffer("kept.append(self.bn1.{0}.clone())\nself.bn2.{0}.copy_(self.bn1.{0})")
    + "\ny = self.bn2(y)\n"
    + for_each_buffer("kept.append(self.bn2.{0}.clone())\nself.bn2.{0}.zero_()")
    + "\nreturn y, kept"
)


def test_copies_are_copies(device):
    assert_like_eager(COPIES, device, backend, backward=False)  # torch refuses one after `zero_`


def test_a_returned_copy_outlives_the_next_call():
    class Net(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x), self.running_mean.clone()

    model = torch.compile(Net(1), backend=without_code_generation)
    first, second = (model(torch.tensor([[9.0], [11.0]]))[1] for _ in range(2))
    assert (first.item(), second.item()) == pytest.approx((1.0, 1.9))


@pytest.mark.parametrize(
    "source",
    [
        "return self.bn1(self.bn1(x)), self.bn1.running_var * 1",
        "old = self.bn1.running_mean.clone()\nreturn self.bn1(x), old",
        "y = self.bn1(x)\nself.bn1.running_mean.data.mul_(2)\nreturn self.bn1(y), x",
        "view = self.bn1.running_mean[:3]\ny = self.bn1(x)\nreturn y, view + 0",
        "y = self.bn1(x)\nreturn y + F.batch_norm(x, *[*self.bn1.buffers()][:2]).detach(), x",
        "mean = torch.zeros_like(self.bn1.running_mean)\n"
        "return F.batch_norm(x, mean, mean + 1, training=True), mean",
    ],
)
def test_other_uses(device, source):
    assert_like_eager(source, device)


CONVERSIONS = {
    "stock": lambda model: model,
    "converted": ours.convert,
    "kept": partial(ours.convert, keep_when_compiled=True),
}


@pytest.mark.parametrize(
    ("conversion", "momentum"), [("stock", 0.1), ("converted", None), ("kept", 0.1)]
)
@pytest.mark.parametrize(
    "product",
    [
        "self.bn1(x) * (buffer / 5)",
        "(buffer / 5) * self.bn1(x)",
        "buffer.clone() * self.bn1(x)",
        "(x + buffer).sin() * self.bn1(x)",
    ],
)
@pytest.mark.parametrize("name", ["running_var", "num_batches_tracked"])
def test_a_gradient_that_depends_on_a_buffer(device, conversion, momentum, product, name):
    """Inductor's backward would read the buffer again, after the forward has changed it."""
    model = block_with(f"buffer = self.bn1.{name}.view(-1, 1, 1)\nreturn {product}, x").to(device)
    model.bn1.momentum = momentum
    twin = CONVERSIONS[conversion](copy.deepcopy(model))
    compiled = torch.compile(twin, backend=without_code_generation, fullgraph=True)
    assert_close(steps(compiled, device), steps(model, device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_cumulative_average_needs_no_operator_of_ours(strict):
    stock, x = nn.BatchNorm2d(6, momentum=None), torch.randn(SHAPE)
    program = torch.export.export(ours.convert(copy.deepcopy(stock)), (x,), strict=strict)
    assert not any("nbnorm" in str(node.target) for node in program.graph.nodes)
    exported = program.module()
    for batch in x, x + 1:
        assert_close(exported(batch), stock(batch))
    assert_close(exported.state_dict(), stock.state_dict())


def test_two_forwards_of_a_checkpoint_before_one_backward(device):
    source = "return checkpoint(self.residual, x, use_reentrant=False), x"
    assert_like_eager(source, device, eager="return self.residual(x), x", forwards=2)


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget(device, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_like_eager("return self.residual(x), x", device, forwards=2)


def test_a_layer_is_frozen_and_then_trains_in_one_graph():
    """The first call saves the buffers, and torch does not count the second's write to them."""
    model = block_with("return F.batch_norm(x, *[*self.bn1.buffers()][:2]) * self.bn1(x), x")
    results = [
        steps(torch.compile(copy.deepcopy(model), backend=compiler, fullgraph=True), "cpu")
        for compiler in (Traced(), "aot_eager")
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm", [partial(nn.BatchNorm2d, 6), partial(nn.GroupNorm, 2, 6)])
def test_a_gradient_inside_the_graph_keeps_its_graph(device, norm):
    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this torch does not trace autograd.grad")
    model = block_with(
        "score = (F.silu(self.bn1(x)) * x.detach().cos()).sum()\n"
        "return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()"
    )
    model.bn1 = norm()
    model.to(device, torch.float64)
    x, traced = torch.randn(SHAPE).to(device, torch.float64).requires_grad_(), Traced()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        got = torch.autograd.grad(torch.compile(model, backend=traced)(x), x)
    assert_close(got, torch.autograd.grad(model(x), x))
    assert traced.fused == ["silu"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, row: F.batch_norm(x, None, None, row, row, True),
        lambda x, row: F.batch_norm(x, None, None, x[0, :, 0, 0], row, True),
        lambda x, row: F.relu(F.batch_norm(x, None, None, training=True) + x),
        lambda x, row: F.batch_norm(x, row, row, training=True),
        lambda x, row: F.batch_norm(x, row, row + 1, row, training=True),
    ],
)
def test_arguments_that_overlap(device, call):
    x, row = torch.randn(SHAPE, device=device), torch.rand(6, device=device)
    results = []
    for compiler in Traced(), "aot_eager":
        torch.compiler.reset()
        results.append([torch.compile(call, backend=compiler)(x, own := row.clone()), own])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_compiled_autograd_over_a_fused_group_norm(device):
    stock = nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU()).to(device)
    model = ours.convert(copy.deepcopy(stock), norms="all", fuse=True)
    for shape in SHAPE, (7, 6, 2, 9), (3, 6, 4, 4):
        x, twin = (torch.ones(shape, device=device).cumsum(2).requires_grad_() for _ in range(2))
        loss = model(x).sin().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        stock(twin).sin().sum().backward()
        assert_close(x.grad, twin.grad, rtol=1e-4, atol=1e-4)


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 6)

    def forward(self, x, keep):
        return self.norm(x[keep].movedim(-1, 1))


@pytest.mark.optional
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, inputs: torch.export.export(model, inputs).module(),
        lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
        lambda model, inputs: torch.compile(model, backend=Traced(), fullgraph=True),
    ],
    ids=["export", "strict export", "compile"],
)
def test_a_batch_whose_size_depends_on_the_data(device, capture, monkeypatch):
    # An export that fails leaves a hook here, which would break later tests.
    monkeypatch.setattr(torch.nn.modules.module, "_global_buffer_registration_hooks", OrderedDict())
    model = Selecting().to(device).requires_grad_(False)
    inputs = torch.randn(8, 5, 3, 6, device=device), torch.arange(8, device=device) % 3 > 0
    try:
        expected = torch.export.export(model, inputs).module()(*inputs)
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode:
        pytest.skip("this torch cannot export the stock model")
    got = capture(ours.convert(model, norms="all"), inputs)(*inputs)
    assert_close(got, channels_last(expected), check_stride=True)
