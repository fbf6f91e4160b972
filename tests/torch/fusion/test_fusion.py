"""`convert(fuse=True)` fuses what it may, and changes no result."""

import copy
import logging
import pickle
import random
import weakref

import pytest

import nbnorm
from nbnorm.kernels.formulas import activations

from ...support.blocks import Block, Scale, fused_pair, with_forward
from ...support.layers import SHAPE, assert_same_step, on_our_kernels, step

torch = pytest.importorskip("torch")
nn, F, ours = torch.nn, torch.nn.functional, nbnorm.torch
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran")


def test_a_residual_block(device):
    model, exact = fused_pair(Block(), device)
    assert type(model) is Block
    assert list(model.state_dict()) == list(exact.state_dict())
    assert ours.fusions(model) == {"bn1": "relu", "bn2": "add+relu"}
    for training in (True, False):
        x = torch.randn(SHAPE).to(device)
        y, *_ = assert_same_step(model.train(training), exact.train(training), x)
        assert on_our_kernels(y)


def test_a_network_with_a_shortcut_and_its_copies(caplog):
    block = Block(lambda: nn.Conv2d(6, 6, 1, bias=False), shortcut=True)
    with caplog.at_level(logging.INFO, "nbnorm.torch"):
        model, exact = fused_pair(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(), block))
    assert "2.bn2 is fused with add+relu" in caplog.messages
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert ours.fusions(twin) == {"0": "relu", "2.bn1": "relu", "2.bn2": "add+relu"}
        y, *_ = assert_same_step(twin, copy.deepcopy(exact), torch.randn(SHAPE))
        assert on_our_kernels(y)
    assert ours.fusions(ours.revert(model)) == {}
    assert b"nbnorm" not in pickle.dumps(model)


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.LeakyReLU(0.3), nn.SiLU(), nn.Mish()], ids=str
)
def test_each_activation_and_its_second_derivative(activation):
    results, x = [], torch.randn(SHAPE)
    model, exact = fused_pair(nn.Sequential(nn.BatchNorm2d(6), activation))
    assert on_our_kernels(assert_same_step(model, exact, x)[0])
    for twin, source in [(model, x), (exact, x.double())]:
        results.append(penalty_gradients(twin, source))
    assert_close(*results, check_dtype=False, rtol=2e-5, atol=2e-5)


def penalty_gradients(model, x):
    inputs = [x.detach().requires_grad_(), *model.parameters()]
    (dx,) = torch.autograd.grad(model(inputs[0]).sin().sum(), inputs[0], create_graph=True)
    return [dx, *torch.autograd.grad(dx.square().mean(), inputs)]


def test_the_second_derivative_after_an_add():
    (model, exact), x = fused_pair(Block()), torch.randn(SHAPE)
    got, expected = penalty_gradients(model, x), penalty_gradients(exact, x.double())
    assert_close(got, expected, check_dtype=False, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("threads", [False, True])
def test_a_second_derivative_leaves_autograds_threads_as_they_are(threads, monkeypatch):
    """Each thread numbers its own nodes, and the numbers order checkpoints' second runs."""
    model, _ = fused_pair(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()))
    x, grad, seen = torch.randn(SHAPE, requires_grad=True), torch.autograd.grad, []

    def nested_grad(*args, **options):
        seen.append(torch.autograd.is_multithreading_enabled())
        return grad(*args, **options)

    monkeypatch.setattr(torch.autograd, "grad", nested_grad)
    with torch.autograd.set_multithreading_enabled(threads):
        grad(model(x).sum(), x, create_graph=True)
    assert seen == [threads]


def fused_with(name):
    (kind,) = [each for each in dir(nn) if each.lower() == name.replace("_", "")]
    model, exact = fused_pair(nn.Sequential(nn.BatchNorm2d(SHAPE[1]), getattr(nn, kind)()))
    assert ours.fusions(model) == {"0": name}
    return model, exact


@pytest.mark.parametrize("name", activations.NAMES)
def test_the_second_derivative_of_every_activation(name):
    (model, exact), x = fused_with(name), torch.randn(SHAPE)
    with torch.autograd.graph.save_on_cpu():
        got = penalty_gradients(model, x)
    expected = penalty_gradients(exact, x.double())
    assert_close(got, expected, check_dtype=False, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", activations.NAMES)
def test_a_batched_backward_through_every_activation(name):
    def gradients(model, x, dys):
        y = model(x.requires_grad_())

        def backward(dy):
            return torch.autograd.grad(y, x, dy, retain_graph=True)

        batched = torch.autograd.grad(y, x, dys, retain_graph=True, is_grads_batched=True)
        return batched, torch.vmap(backward)(dys)

    (model, exact), x, dys = fused_with(name), torch.randn(SHAPE), torch.randn(3, *SHAPE)
    got, expected = gradients(model, x, dys), gradients(exact, x.detach().double(), dys.double())
    assert_close(got, expected, check_dtype=False, rtol=2e-5, atol=2e-5)


def test_checkpointing_recomputes_the_mask(device):
    from torch.utils.checkpoint import checkpoint

    model, _ = fused_pair(Block(), device)
    x, dy = torch.randn(SHAPE, device=device), torch.randn(SHAPE, device=device)
    expected = step(model, x, dy)[1]
    checkpoint(model, x.requires_grad_(), use_reentrant=False).backward(dy)
    assert_close(x.grad, expected)


def functions(self, x):
    return torch.relu(x + self.bn2(F.relu(self.bn1(x), inplace=True)))


def broadcast_residual(self, x):
    return self.act(x.mean(0) + self.bn1(x))


def used_twice(self, x):
    y = self.bn1(x)
    return F.relu(y) + y


def sum_used_twice(self, x):
    y = self.bn1(x) + x
    return F.relu(y) * y


def added_into_an_alias(self, x):
    y = self.conv1(x)
    alias = self.drop(y)
    y += self.bn1(x)
    return F.relu(y) + alias + self.act(self.bn2(x))


def silu_after_an_add(self, x):
    return F.silu(self.bn1(x) + x)


def branches_on_data(self, x):
    return self.act(self.bn1(x)) if x.abs().sum() > 0 else x


def draws_in_python(self, x):
    return self.act(self.bn1(x)) if random.random() < 2 else x


def draws_in_torch(self, x):
    return self.act(self.bn1(x)) if torch.rand(1) < 2 else x


def stops_a_gradient(self, x):
    with torch.no_grad():
        gate = x.sigmoid()
    return self.act(self.bn1(x)) * gate


def keeps_a_value(self, x):
    self.last = x
    return self.act(self.bn1(x))


def keeps_a_list(self, x):
    self.seen.append(1)
    return self.act(self.bn1(x))


def halves_a_size(self, x):
    height = half = x.size(2)
    half //= 2
    return self.act(self.bn1(x)) * half / height


def has_a_negative_base(self, x):
    return self.act(self.bn1(x)) * (-2) ** x.size(0)


def nests_its_arguments(self, x):
    a, b = self.act(self.bn1(x)).chunk(2, dim=1)
    return torch.cat(tensors=[b, a], dim=1)[..., 1 : x.size(3), None].clamp(max=1e999)


def changes_a_view(self, x):
    y = self.act(self.bn1(x)) * 2
    view = y.mT
    view += 1
    return y


def reads_a_shape_that_then_changes(self, x):
    y = x * 2
    shape = y.shape
    y.unsqueeze_(0)
    return self.act(self.bn1(x)) * y.view(shape)


def compares_identities(self, x):
    y = self.act(self.bn1(x))
    return y if x.dtype is y.dtype else -y


def compares_with_a_constant(self, x):
    y = self.act(self.bn1(x))
    return y if self.training is True else -y


def asks_for_a_history(self, x):
    y = self.act(self.bn1(x))
    return y if x.detach().grad_fn is None else -y


def formats_a_value(self, x):
    return self.act(self.bn1(x)).to(f"{x.device}")


def keeps_a_value_in_an_inner_function(self, x):
    def keep(value):
        self.last = value

    keep(x)
    return self.act(self.bn1(x))


FORWARDS = {
    changes_a_view: {"bn1": "relu"},
    reads_a_shape_that_then_changes: {"bn1": "relu"},
    compares_identities: {},
    compares_with_a_constant: {"bn1": "relu"},
    asks_for_a_history: {},
    formats_a_value: {},
    keeps_a_value_in_an_inner_function: {},
    halves_a_size: {"bn1": "relu"},
    has_a_negative_base: {"bn1": "relu"},
    nests_its_arguments: {"bn1": "relu"},
    functions: {"bn1": "relu", "bn2": "add+relu"},
    broadcast_residual: {"bn1": "add+relu"},
    added_into_an_alias: {"bn2": "relu"},
    used_twice: {},
    sum_used_twice: {},
    silu_after_an_add: {},
    branches_on_data: {},
    draws_in_python: {},
    draws_in_torch: {},
    stops_a_gradient: {},
    keeps_a_value: {},
    keeps_a_list: {},
}


@pytest.mark.parametrize("forward", FORWARDS)
def test_only_what_is_safe_is_fused(forward):
    model, exact = fused_pair(with_forward(forward))
    assert ours.fusions(model) == FORWARDS[forward]
    assert type(model.bn1) is ours.BatchNorm2d
    assert not model.seen
    x = torch.randn(SHAPE, requires_grad=True)
    y, expected = model(x), exact(x.double())
    assert_close(y, expected.float())
    dy = torch.randn_like(y)
    assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(expected, x, dy.double()))


@pytest.mark.parametrize("name", ["in", "a-b", 'a"b', "a\\b"])
def test_a_child_may_have_any_name(name):
    stock = nn.Sequential(nn.BatchNorm2d(6), nn.ReLU())
    stock.add_module(name, nn.Tanh())
    model, exact = fused_pair(stock)
    assert ours.fusions(model) == {"0": "relu"}
    assert_same_step(model, exact, torch.randn(SHAPE))


def test_a_value_is_freed_after_its_last_use():
    model, _ = fused_pair(nn.Sequential(Scale(), nn.BatchNorm2d(6), nn.ReLU(), nn.Tanh()))
    first, alive = [], []
    model[0].register_forward_hook(lambda module, inputs, y: first.append(weakref.ref(y)))
    model[3].register_forward_pre_hook(lambda *_: alive.append(first[0]() is not None))
    with torch.no_grad():
        model(torch.randn(SHAPE))
    assert alive == [False]


def test_a_child_may_fill_a_list():
    class Encoder(nn.Module):
        def forward(self, x, skips):
            skips.append(x.tanh())

    def forward(self, x):
        skips = [x]
        self.encoder(self.act(self.bn1(x)), skips)
        return torch.cat(skips)

    stock = with_forward(forward)
    stock.encoder = Encoder()
    (model, exact), x = fused_pair(stock), torch.randn(SHAPE)
    assert_close(model(x), exact(x.double()).float())


def test_a_layer_is_not_moved_past_a_change_to_its_input():
    def forward(self, x):
        x = self.conv1(x)
        return F.relu(self.bn1(x) + self.act(x))

    (model, exact), x = fused_pair(with_forward(forward)), torch.randn(SHAPE)
    assert ours.fusions(model) == {}
    assert_close(model(x), exact(x.double()).float())


def test_the_mode_still_switches_the_forward():
    def forward(self, x):
        y = self.act(self.bn1(x))
        return y + 1 if self.training else y

    model, exact = fused_pair(with_forward(forward))
    for training in (True, False, True):
        x = torch.randn(SHAPE)
        assert_close(model.train(training)(x), exact.train(training)(x.double()).float())
        assert ours.fusions(model) == {"bn1": "relu"}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "gain", 3),
        lambda model: setattr(model, "act", nn.Tanh()),
        lambda model: setattr(model, "downsample", nn.Tanh()),
        lambda model: model.bn1.eval(),
        lambda model: model.bn2.register_forward_hook(lambda module, inputs, y: y * 2),
        lambda model: model.act.register_forward_pre_hook(lambda module, inputs: inputs[0] - 1),
        lambda model: ours.revert(model.bn2),
    ],
)
def test_later_changes_to_the_model_take_effect(change):
    models = fused_pair(Block())
    assert_same_step(*models, torch.randn(SHAPE))
    for model in models:
        change(model)
    assert_same_step(*models, torch.randn(SHAPE))


def test_compile_export_and_fx_see_the_unfused_model():
    torch.compiler.reset()
    model, exact = fused_pair(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(), Block()))
    x = torch.randn(SHAPE)
    assert_same_step(torch.compile(model, fullgraph=True, backend="aot_eager"), exact, x)
    expected = model.eval()(x)
    assert_close(torch.fx.symbolic_trace(model)(x), expected)
    sizes = {"input": {0: torch.export.Dim.AUTO}}
    assert_close(torch.export.export(model, (x,), dynamic_shapes=sizes).module()(x), expected)


@pytest.mark.optional
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_export_needs_no_revert(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, x = ours.convert(Block(), fuse=True).eval(), torch.randn(SHAPE)
    torch.onnx.export(model, (x,), path := tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    (y,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x))
    assert ours.fusions(model) == {"bn1": "relu", "bn2": "add+relu"}


def test_a_graph_module_can_still_be_pickled_and_edited():
    model, x = ours.convert(torch.fx.symbolic_trace(Block()), fuse=True), torch.randn(SHAPE)
    y = model(x)
    assert on_our_kernels(model.bn1(x))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), y)
    output = list(model.graph.nodes)[-1]
    with model.graph.inserting_before(output):
        output.args = (model.graph.call_function(torch.neg, output.args),)
    model.recompile()
    assert torch.equal(model(x), -y)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_sum_is_laid_out_like_its_first_addend(device, layout):
    def forward(self, x):
        return F.relu(x + self.bn1(self.conv1(x).contiguous(memory_format=torch.channels_last)))

    model, exact = fused_pair(with_forward(forward), device)
    x = torch.randn(SHAPE).to(memory_format=layout)
    assert model(x.to(device)).stride() == exact(x.double()).stride() == x.stride()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("activation", ["relu", "add+relu", "relu6", "hardswish"])
@pytest.mark.parametrize("norm", ["batch", "group", "instance"])
def test_no_gradient_passes_a_unit_that_is_off(device, norm, activation, bad, create_graph):
    adds, _, name = activation.rpartition("+")
    arguments = {"batch": (None, None), "group": (2,), "instance": (None, None)}[norm]
    x = torch.randn(SHAPE).to(device, torch.float64).requires_grad_()
    weight = torch.full((6,), 5.0).to(x).requires_grad_()
    options = {"weight": weight, **({"training": True} if norm == "batch" else {})}
    z = getattr(F, f"{norm}_norm")(x, *arguments, **options)
    expected = getattr(F, name)(z + x if adds else z)
    y = getattr(ours, f"{norm}_norm")(
        x, *arguments, **options, activation=name, residual=x if adds else None
    )
    assert on_our_kernels(y)
    dy = torch.randn_like(y).masked_fill(expected == 0, bad)
    got = torch.autograd.grad(y, [x, weight], dy, create_graph=create_graph)
    assert_close(got, torch.autograd.grad(expected, [x, weight], dy))


@pytest.mark.parametrize("slope", ["1e-2", float("inf"), 0.0])
def test_a_slope_that_the_kernels_do_not_take(slope):
    model = nn.Sequential(nn.BatchNorm2d(6), nn.LeakyReLU(slope))
    assert ours.fusions(ours.convert(model, fuse=True)) == {}
