"""Other libraries' layers and wrapped activations are taken only if they do what we know."""

import copy
import importlib.util
import inspect
import pickle

import pytest

from ...support.blocks import fused_pair
from ...support.layers import SHAPE, assert_same_step, on_our_kernels, ours
from ...support.models import import_torchvision
from ...support.observers import OBSERVERS, checkpointed_gradients

torch = pytest.importorskip("torch")
torchvision = import_torchvision()
norm_act = pytest.importorskip("timm.layers.norm_act")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
NormAct, Frozen = norm_act.BatchNormAct2d, torchvision.ops.FrozenBatchNorm2d
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran")


def varied(model):
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.uniform_(0.5, 2)
    return model


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Twice(Wrapper):
    def forward(self, x):
        return self.inner(x) * 2


class Ignored(Wrapper):
    def forward(self, x):
        self.inner(x)
        return x


TAILS = {
    "a module": ([Wrapper(nn.SiLU())], "silu"),
    "a function": ([Wrapper(F.gelu)], "gelu"),
    "nested": ([nn.Sequential(nn.Identity(), Wrapper(nn.LeakyReLU(0.3)))], "leaky_relu"),
    "no dropout": ([nn.Dropout(0), nn.ReLU6(inplace=True)], "relu6"),
    "full dropout": ([nn.Dropout(1), nn.ReLU()], None),
    "tanh's GELU": ([nn.GELU("tanh")], None),
    "another clamp": ([nn.Hardtanh(0, 1)], None),
    "more": ([Twice(nn.ReLU())], None),
    "less": ([Ignored(nn.ReLU())], None),
    "two": ([Wrapper(nn.Sequential(nn.SiLU(), nn.ReLU()))], None),
}


@pytest.mark.parametrize("name", TAILS)
def test_a_wrapped_activation(name):
    tail, fused = copy.deepcopy(TAILS[name])
    model, exact = fused_pair(nn.Sequential(nn.BatchNorm2d(6), *tail))
    assert ours.fusions(model) == ({"0": fused} if fused else {})
    assert on_our_kernels(assert_same_step(model, exact, torch.randn(SHAPE))[0]) or not fused


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1], "p", 1.0),
        lambda model: setattr(model[2].inner, "max_val", 1.0),
        lambda model: setattr(model[2], "inner", nn.Tanh()),
        lambda model: model[2].inner.register_forward_hook(lambda module, inputs, y: -y),
        lambda model: setattr(model[2].inner, "forward", torch.sin),
    ],
)
def test_a_later_change_inside_a_wrapper(change):
    models = fused_pair(nn.Sequential(nn.BatchNorm2d(6), nn.Dropout(0), Wrapper(nn.ReLU6())))
    assert_same_step(*models, torch.randn(SHAPE))
    for model in models:
        change(model)
    assert_same_step(*models, torch.randn(SHAPE))


def frozen_with_an_activation():
    return norm_act.freeze_batch_norm_2d(NormAct(6, act_layer="silu"))


LAYERS = {
    "timm": (lambda: NormAct(6, act_layer="hard_swish"), {"": "hardswish"}),
    "timm, cumulative": (lambda: NormAct(6, momentum=None), {"": "relu"}),
    "timm, no activation": (lambda: NormAct(6, apply_act=False), {}),
    "timm, frozen": (frozen_with_an_activation, {"": "silu"}),
    "frozen": (lambda: Frozen(6), {}),
    "frozen, ReLU": (lambda: nn.Sequential(Frozen(6), nn.ReLU()), {"0": "relu"}),
}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_there_and_back(device, name, fuse):
    make, fusions = LAYERS[name]
    stock = varied(make())
    model = ours.convert(ours.convert(copy.deepcopy(stock)), fuse=fuse).to(device)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert isinstance(model, type(stock))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        exact, x = copy.deepcopy(stock).double(), torch.randn(SHAPE, device=device)
        assert ours.fusions(twin) == (fusions if fuse else {})
        for training in (True, True, False):
            assert_same_step(twin.train(training), exact.train(training), x)
        (outcome,) = ours.report(twin, x).layers.values()
        assert (outcome.ours, bool(outcome.fused)) == (True, fuse and bool(fusions))
    assert b"nbnorm" not in pickle.dumps(ours.revert(model))


@pytest.mark.parametrize("name", LAYERS)
def test_what_watches_torch_sees_the_same(name):
    torch.compiler.reset()
    stock = varied(LAYERS[name][0]()).double()
    model, x = ours.convert(copy.deepcopy(stock), fuse=True), torch.randn(SHAPE).double()
    for watched in ([0], [1]):
        use = x, False, OBSERVERS["dispatch mode"], watched
        assert_close(checkpointed_gradients(model, *use), checkpointed_gradients(stock, *use))
    assert_close(torch.fx.symbolic_trace(nn.Sequential(model.eval()))(x), stock.eval()(x))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), stock(x))
    assert_close(torch.export.export(model, (x,)).module()(x), stock(x))


def test_a_frozen_resnet_block_keeps_no_more_than_it_did():
    def saved_bytes(model):
        sizes = {}

        def pack(tensor):
            sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(x)
        return sum(sizes.values())

    shortcut = nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), Frozen(6))
    block = torchvision.models.resnet.BasicBlock(6, 6, downsample=shortcut, norm_layer=Frozen)
    stock, x = varied(block), torch.randn(SHAPE, requires_grad=True)
    model = ours.convert(copy.deepcopy(stock), fuse=True)
    assert ours.fusions(model) == {"bn1": "relu", "bn2": "add+relu"}
    assert saved_bytes(model) <= saved_bytes(stock)
    assert_same_step(model, stock.double(), x)


def test_a_frozen_layer_promotes_a_half_input():
    stock, x = varied(Frozen(6)), torch.randn(SHAPE).half().requires_grad_()
    y, expected = ours.convert(copy.deepcopy(stock))(x), stock(x)
    assert "Nbnorm" in y.grad_fn.name()
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [(NormAct, "self.drop(x)", "self.drop(x) + 1"), (Frozen, "b - rm", "b + rm")],
)
def test_a_namesake_that_does_something_else_is_left_alone(tmp_path, kind, old, new):
    def loaded(name, source):
        (path := tmp_path / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        vars(module := importlib.util.module_from_spec(spec)).update(vars(inspect.getmodule(kind)))
        exec(compile(source, str(path), "exec"), vars(module))
        return getattr(module, kind.__name__)

    source = inspect.getsource(kind)
    same, other = loaded("same", source), loaded("other", source.replace(old, new))
    assert type(ours.convert(same(6))) is not same
    with pytest.warns(UserWarning, match=f"none of .* 1 .*{kind.__name__} has a forward of its"):
        assert type(ours.convert(other(6))) is other


@pytest.mark.parametrize("kind", [NormAct, Frozen])
def test_a_later_patch_runs(monkeypatch, kind):
    model, x = ours.convert(nn.Sequential(kind(6), nn.ReLU()), fuse=True), torch.randn(SHAPE)
    model(x)
    monkeypatch.setattr(kind, "forward", lambda self, x: x + 7)
    assert_close(model(x), x + 7)


@pytest.mark.parametrize("kind", [NormAct, Frozen])
def test_scripting_still_works(kind):
    stock, x = varied(nn.Sequential(kind(6), nn.ReLU())), torch.randn(SHAPE)
    script = torch.jit._script.script  # torch 2.16 no longer exports it
    assert_close(script(ours.convert(copy.deepcopy(stock), fuse=True))(x), stock(x))


@pytest.mark.parametrize("kind", [NormAct, Frozen])
def test_the_strides_stay_and_so_does_the_freedom_to_change_x(kind):
    stock, x = nn.Sequential(kind(6), nn.SiLU()), torch.randn(SHAPE, requires_grad=True)
    model = ours.convert(copy.deepcopy(stock), fuse=True)
    assert model(x.mT).stride() == stock(x.mT).stride()
    if kind is Frozen:
        outputs = [(h := x * 2).add_(twin(h)) for twin in (model, stock)]
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


def dense_block(**options):
    options = {"drop_rate": 0.0, "memory_efficient": False} | options
    return torchvision.models.densenet._DenseBlock(2, SHAPE[1], 2, 4, **options).double()


@pytest.mark.parametrize(
    ("options", "fused"), [({}, 4), ({"drop_rate": 0.5}, 4), ({"memory_efficient": True}, 0)]
)
def test_torchvisions_dense_layers(device, options, fused):
    stock = dense_block(**options).to(device)
    model = ours.convert(copy.deepcopy(stock), fuse=True)
    assert list(ours.fusions(model).values()) == ["relu"] * fused
    x, results = torch.randn(SHAPE, device=device).double(), []
    for twin in stock, model, pickle.loads(pickle.dumps(model)):
        torch.manual_seed(1)
        y = twin(x)
        results.append((y, torch.autograd.grad(y.sin().sum(), list(twin.parameters()))))
    assert_close(results[1:], results[:1] * 2)
    assert_close(model.state_dict(), stock.state_dict())
    assert sum(each.fused == "relu" for each in ours.report(model, x).layers.values()) == fused


def test_a_dense_layer_follows_its_input_its_options_and_its_class(monkeypatch):
    stock, x = dense_block().denselayer1, torch.randn(SHAPE).double()
    layer = ours.convert(copy.deepcopy(stock), fuse=True)
    assert_close(layer(x), stock(x))
    assert_close(layer([x]), stock([x]))
    layer.memory_efficient = True
    assert not ours.fusions(layer)
    layer.memory_efficient = False
    assert len(ours.fusions(layer)) == 2
    monkeypatch.setattr(type(layer), "forward", lambda self, features: features[0] + 7)
    assert_close(layer([x]), x + 7)


def test_a_dense_layer_follows_a_patched_dropout_and_a_property(monkeypatch):
    stock, x = dense_block(drop_rate=0.5).denselayer1, torch.randn(SHAPE).double()
    layer = ours.convert(copy.deepcopy(stock), fuse=True)
    monkeypatch.setattr(F, "dropout", lambda y, *, p, training: y * p)
    assert_close(layer([x]), stock([x]))
    monkeypatch.setattr(type(layer), "memory_efficient", property(lambda _: True), raising=False)
    assert not ours.fusions(layer)


def test_fx_traces_a_fused_dense_block():
    stock, x = dense_block(), torch.randn(SHAPE).double()
    assert_close(
        torch.fx.symbolic_trace(ours.convert(copy.deepcopy(stock), fuse=True))(x), stock(x)
    )


def test_a_list_goes_to_any_other_modules_own_forward():
    model = ours.convert(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()), fuse=True)
    for features in [], [torch.randn(SHAPE)]:
        with pytest.raises(AttributeError, match="'list' object has no attribute 'dim'"):
            model(features)


@pytest.mark.parametrize("by_timm", [False, True])
def test_timms_synchronised_layers_are_copied_and_reverted(by_timm):
    stock = NormAct(6)
    layer = norm_act.convert_sync_batchnorm(NormAct(6)) if by_timm else NormAct(6)
    kind = type(layer)
    ours.convert(ours.convert(layer, fuse=True), sync=True)
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert {ours.SyncBatchNorm, kind} <= {*type(twin).__mro__}
        assert ours.fusions(twin) == {"": "relu"}
        assert_same_step(twin, copy.deepcopy(stock).double(), torch.randn(SHAPE))
        assert type(ours.revert(twin)) is kind


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "hardswish"])
@pytest.mark.parametrize("added", [None, SHAPE, SHAPE[1:]])
def test_fusing_by_hand(device, activation, added):
    inputs = [torch.randn(shape, device=device).double() for shape in (SHAPE, 6, 6, added or 1)]
    x, weight, bias, residual = (each.requires_grad_() for each in inputs)
    fusion = {"activation": activation, "residual": added and residual}
    y = ours.batch_norm(x, None, None, weight, bias, True, **fusion)
    expected = F.batch_norm(x, None, None, weight, bias, True) + (residual if added else 0)
    # On CUDA, torch's hardswish has float32 constants. After an add it is what runs.
    expected = getattr(F, activation)(expected.cpu()).to(device) if activation else expected
    assert on_our_kernels(y) == (not added or (added == SHAPE and activation != "hardswish"))
    tolerance = {"rtol": 1e-6, "atol": 1e-6} if added and activation == "hardswish" else {}
    assert_close(y, expected, **tolerance)
    used = inputs[: 4 if added else 3]
    assert_close(
        *(torch.autograd.grad(each.sin().sum(), used) for each in (y, expected)), **tolerance
    )


def test_an_unknown_activation_is_refused_before_anything_is_written():
    mean, var = torch.zeros(6), torch.ones(6)
    with pytest.raises(ValueError, match="activation must be one of"):
        ours.batch_norm(torch.randn(SHAPE), mean, var, training=True, activation="tanh")
    assert not mean.any()
