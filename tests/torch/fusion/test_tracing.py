"""Whatever a forward does, and whatever changes later, a converted model is the stock one."""

import copy
import random
import textwrap
from contextlib import ExitStack
from types import MethodType
from unittest import mock

import pytest

from ...support.blocks import SmallBlock, runs_fused
from ...support.layers import on_our_kernels, ours

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran")

SOURCE = """
class Base(nn.Module):
    shift = 0.25

    def __init__(self):
        super().__init__()
        self.conv, self.bn1, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.skip, self.act, self.leaky = nn.Identity(), nn.ReLU(), nn.LeakyReLU(0.2)
        self.side, self.nothing, self.extra = nn.Sequential(nn.Tanh()), Nothing(), None
        self.gain, self.mode = 2.0, "a"

    def head(self, y, factor=3, *, offset=1):
        return y * factor + offset

    def either(self, y, other=None):
        return y if other is None else -y

    @property
    def drawn(self):
        return next(DRAWS)

class Nothing(nn.Module):
    def forward(self, y):
        return None

class Net(Base):
    def forward(self, x):
        y = x
{body}
        return y
"""
CHAINS = [
    "y = self.act(self.bn1(y))",
    "y = self.leaky(self.skip(self.bn2(y)))",
    "y = F.relu(self.bn1(y) + x)",
    "y = torch.relu(torch.add(x, self.bn2(y)))",
    "y = F.silu(self.bn2(y))",
    "y = self.bn2(self.conv(y))\nz = self.side(x)\ny += z\ny = self.act(y)",
]
TRACED = [
    "y = self.head(y)",
    "y = self.either(y)",
    "y = y * self.gain - self.shift",
    "y = 1 - y if self.training else +y",
    "y = y * (2 if self.mode in ('a', 'b') and not self.extra else 5)",
    "if self.extra is not None:\n    y = self.extra(y)",
    "a, b = y.chunk(2, dim=1)\ny = torch.cat([b, a], 1)",
    "for k in (1, 2):\n    y = y + y[:, :k].mean() / k",
    "y = y.view([y.size(0), -1]).tanh().view(*(y.shape,))",
    "y = {'a': y, 'b': -y}[self.mode]",
    "y = F.softplus(y) ** 2",
    "assert self.gain, f'got {self.gain}'",
]
REFUSED = [
    "y = y * (2 if x.dim() in {4, 5} else 1)",
    "y = y * (2 if x.dim() in (4, 5) else 1)",
    "y = y * {4: 2.0}.get(x.dim(), 7.0)",
    "y = y * (2 if {x.size(2): 0, x.size(3): 0}.popitem() else 1)",
    "y = y * [4, 3].count(x.dim())",
    "y = y * (1, 2, 3, 4, 5)[x.dim()]",
    "y = y * (2 if (x.dim(),) == (4,) else 1)",
    "y = y * (2 if 4 in x.shape else 1)",
    "match y.shape:\n    case (_, _, _, _):\n        y = y * 2",
    "match y:\n    case torch.Tensor():\n        y = y * 2",
    "match self.nothing(y):\n    case None:\n        y = y * 2",
    "y = y * 2 if self.nothing(y) is None else y",
    "z = self.nothing(y)\ny = y * 2 if z is None else y",
    "y = y * 2 if (self.nothing(y) if self.gain else self.mode) is None else y",
    "y = y * 2 if y.is_contiguous() is True else y",
    "y = self.either(y, self.nothing(y))",
    "y = y * 2 if self.skip(y) is y else y",
    "y = y * 2 if isinstance(y, torch.Tensor) else y",
    "y = y * 2 if y.__class__.__name__ == 'Tensor' else y",
    "y = y * 2 if '{0.__class__.__name__}'.format(y) == 'Tensor' else y",
    "y = y * 2 if '%s' % x.dim() == '4' else y",
    "y = y * 2 if f'{x.dim()!r}' == '4' else y",
    "y = y * 2 if self.act == self.act else y",
    "y = y * 2 if F.relu in {F.relu: 0} else y",
    "y = y * 2 if not self.side else y",
    "y = y * 2 if self.act.inplace else y",
    "y = y * 2 if torch.is_grad_enabled() else y",
    "for n in y.shape:\n    y = y + n",
    "a = b = [1]\na += y.shape\ny = y * b[-1]",
    "y = y * self.drawn",
    "y = y * GAIN",
    "y = (lambda: y * 2)()",
]


def patch(path, name, new):
    """Each change is given the model, its source's globals, and a stack that undoes it."""

    def change(model, names, undo):
        owner = eval(path, names | {"self": model})
        value = eval(new, names | {"self": model, "old": getattr(owner, name, None)})
        if isinstance(owner, nn.Module) or (name.startswith("__") and not isinstance(owner, type)):
            setattr(owner, name, value)
        else:
            undo.enter_context(mock.patch.object(owner, name, value, create=True))

    return change


def run(source):
    return lambda model, names, undo: exec(source, names, {"self": model, "undo": undo})


DOUBLED = "lambda *args, **kwargs: old(*args, **kwargs) * 2"
CHANGES = {
    **{
        f"{path}.{name}": patch(path, name, DOUBLED)
        for path, names in {
            "Net": "forward head",
            "Base": "head",
            "self": "head forward",
            "self.act": "forward",
            "self.bn1": "forward",
            "self.skip": "forward",
            "type(self.bn2)": "forward",
            "nn.ReLU": "forward __call__",
            "nn.LeakyReLU": "forward",
            "nn.Identity": "forward",
            "nn.BatchNorm2d": "forward __call__",
            "nn.modules.batchnorm._BatchNorm": "forward",
            "F": "relu leaky_relu silu softplus batch_norm",
            "torch": "relu add cat batch_norm",
            "torch.Tensor": "__add__ __iadd__",
        }.items()
        for name in names.split()
    },
    "code": patch("Base.head", "__code__", "(lambda s, y, factor=0, *, offset: y - 4).__code__"),
    "forward's code": patch("Net.forward", "__code__", "(lambda s, x: x - 4).__code__"),
    "defaults": patch("Base.head", "__defaults__", "(5,)"),
    "keyword defaults": run("Base.head.__kwdefaults__['offset'] = 9"),
    "a mock": patch("Net", "forward", "mock.Mock(side_effect=torch.sin)"),
    "a static method": patch("Net", "head", "staticmethod(lambda y: y / 2)"),
    "a property": patch("Net", "gain", "property(lambda self: 7.0)"),
    "class attribute": patch("Base", "shift", "3.0"),
    "shadowed class attribute": patch("self", "shift", "4.0"),
    "shadowed child": patch("Net", "act", "staticmethod(torch.tanh)"),
    "class": run("self.__class__ = type('Other', (Net,), {'head': lambda self, y: -y})"),
    "child's class": run("self.act.__class__ = nn.Tanh"),
    "global": run("global F, GAIN; F, GAIN = mock.Mock(wraps=F, relu=torch.tanh), 5"),
    "scalar": patch("self", "gain", "-1.5"),
    "text": patch("self", "mode", "'b'"),
    "slope": patch("self.leaky", "negative_slope", "0.5"),
    "child": patch("self", "act", "nn.Sigmoid()"),
    "new child": patch("self", "extra", "nn.Tanh()"),
    "shared layer": run("self.side.append(self.bn2)"),
    "mode": run("self.train(not self.training)"),
    "hook": run("self.bn1.register_forward_hook(lambda m, x, y: y * 2)"),
    "pre-hook": run("self.act.register_forward_pre_hook(lambda m, x: x[0] - 1)"),
    "backward hook": run("self.leaky.register_full_backward_hook(lambda m, dx, dy: (dx[0] * 2,))"),
    "global hook": run(
        "undo.callback(nn.modules.module.register_module_forward_hook("
        "lambda m, x, y: y * 2 if type(m) is nn.ReLU else y).remove)"
    ),
    "hook that sets an attribute": run(
        "self.conv.register_forward_hook(lambda *_, m=self: vars(m).update(gain=m.gain + 1))"
    ),
}


def history(lines, changes, fuse):
    """Results before, after each change, and after the patches are undone. `None` is stock."""
    names = {"torch": torch, "nn": nn, "F": F, "mock": mock, "GAIN": 3, "DRAWS": iter(range(1, 99))}
    exec(SOURCE.format(body=textwrap.indent("\n".join(lines), 8 * " ")), names)
    torch.manual_seed(0)
    model = names["Net"]().double()
    if fuse is not None:
        ours.convert(model, fuse=fuse)

    def step():
        x = torch.randn(3, 4, 2, 2, dtype=torch.float64, requires_grad=True)
        y = model(x)
        gradient = torch.autograd.grad(y, x, torch.randn(y.shape, dtype=y.dtype))
        return y, gradient, copy.deepcopy(model.state_dict())

    fused, results = ours.fusions(model), [step()]
    with ExitStack() as undo:
        for name in changes:
            CHANGES[name](model, names, undo)
            results.append(step())
    return fused, [*results, step()]


def assert_like_stock(lines, changes=()):
    _, expected = history(lines, changes, None)
    for fuse in (False, True):
        fused, got = history(lines, changes, fuse)
        torch.testing.assert_close(got, expected, msg=lambda text: f"{lines} {changes}\n{text}")
    return fused


@pytest.mark.parametrize("line", TRACED + REFUSED)
def test_a_traced_value_never_steers_python(line):
    assert assert_like_stock([CHAINS[0], line]) == ({"bn1": "relu"} if line in TRACED else {})


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(change):
    assert assert_like_stock(CHAINS + TRACED, [change])


@pytest.mark.parametrize("seed", range(150))
def test_generated_forwards_and_changes(seed):
    rng = random.Random(seed)
    lines = rng.choices(CHAINS, k=2) + rng.sample(TRACED, 3) + rng.sample(REFUSED, seed % 4 == 0)
    rng.shuffle(lines)
    # The others may be applied to what these leave behind.
    last = ["a mock", "a static method", "a property", "forward's code", "shadowed child"]
    changes = sorted(rng.sample(list(CHANGES), 3), key=last.__contains__)
    if "self.bn1.forward" in changes:  # the manual's exception: a bound forward follows its class
        changes = [change for change in changes if "BatchNorm" not in change]
    assert bool(assert_like_stock(lines, changes)) == (seed % 4 != 0)


def test_fusion_returns_when_a_patch_or_a_hook_goes():
    model = SmallBlock()
    hook = model.bn.register_forward_hook(lambda *_: None)
    assert not runs_fused(ours.convert(model, fuse=True))
    hook.remove()
    assert runs_fused(model)
    with mock.patch.object(F, "relu", lambda x, inplace: x.relu()):
        assert not runs_fused(model)
        assert ours.fusions(model) == {}
    assert runs_fused(model)


def test_a_patch_older_than_the_conversion_is_kept():
    with mock.patch.object(nn.ReLU, "forward", nn.Tanh.forward):
        assert ours.convert(SmallBlock(), fuse=True)(torch.randn(5, 4)).min() < 0


def test_a_forward_with_a_closure_reads_its_cell():
    gain = 1

    class Closed(SmallBlock):
        def forward(self, x):
            return self.act(self.bn(x)) * gain

    model = ours.convert(Closed(), fuse=True)
    assert model(torch.randn(5, 4)).any()
    gain = 0
    assert not model(torch.randn(5, 4)).any()


def test_a_child_that_changes_its_parent_midway_is_an_error():
    model = ours.convert(SmallBlock(), fuse=True)
    model.first.forward = MethodType(lambda _, x: setattr(model, "gain", 2) or x, model.first)
    with pytest.raises(RuntimeError, match="changed during its forward"):
        model(torch.randn(5, 4))


def test_unpacking_checks_the_length():
    class Unpacks(SmallBlock):
        def forward(self, x):
            a, b = self.act(self.bn(x))
            return a + b

    model = ours.convert(Unpacks(), fuse=True)
    assert ours.fusions(model) == {"bn": "relu"}
    with pytest.raises(ValueError, match="too many values to unpack"):
        model(torch.randn(3, 4))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_function_mode_sees_the_stock_models_calls(fuse):
    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            calls[-1].append(function)
            return function(*args, **kwargs or {})

    calls, x, converted = [], torch.randn(5, 4), ours.convert(SmallBlock(), fuse=fuse)
    for model in (SmallBlock(), converted):
        calls.append([])
        with torch.device("cpu"), Listening():
            model(x)
    assert F.batch_norm in calls[0]
    assert calls[0] == calls[1]
    with torch.device("cpu"):
        assert on_our_kernels(converted.bn(x))
        assert runs_fused(converted) == fuse


def test_a_patched_synchronised_forward_runs():
    layer = ours.convert(nn.SyncBatchNorm(4))
    with mock.patch.object(nn.SyncBatchNorm, "forward", lambda self, x: x * 0):
        assert not layer(torch.randn(5, 4)).any()


class Acting(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action()
        return x


@pytest.mark.parametrize(
    "action",
    [
        lambda model: setattr(type(model), "shift", 2),
        lambda model: setattr(model, "shift", 2),
        lambda model: model.bn.register_forward_hook(lambda *_: None),
        lambda model: setattr(model.act, "forward", torch.tanh),
    ],
    ids=["class attribute", "attribute that is reset", "hook", "forward"],
)
def test_a_change_by_a_child_is_caught_at_once(action):
    class Shifted(SmallBlock):
        shift = 1

        def forward(self, x):
            return self.last(self.act(self.bn(self.first(x))) + self.shift)

    model = Shifted()
    model.first = Acting(lambda: action(model))
    model.last = Acting(lambda: vars(model).pop("shift", None))
    with pytest.raises(RuntimeError, match="changed during its forward"):
        ours.convert(model, fuse=True)(torch.randn(5, 4))


@pytest.mark.parametrize("shortcut", ["plain", "tied", "acting"])
def test_a_layer_is_not_moved_past_what_could_touch_it(shortcut):
    class Residual(SmallBlock):
        def forward(self, x):
            return self.act(self.bn(self.first(x)) + self.side(x))

    def outcome(convert):
        torch.manual_seed(0)
        model = Residual()
        model.first, model.side = nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
        convert(model)(torch.randn(5, 4))
        if shortcut == "tied":
            model.side[0].running_mean = model.bn.running_mean
        elif shortcut == "acting":
            model.side = Acting(model.bn.eval)
        return model, model(torch.randn(5, 4))

    (model, got), (stock, want) = map(outcome, (lambda m: ours.convert(m, fuse=True), lambda m: m))
    torch.testing.assert_close((got, model.state_dict()), (want, stock.state_dict()))
    assert (got.grad_fn.name() == "NbnormBatchNormBackward") == (shortcut == "plain")


def test_a_copy_through_a_state_of_its_own_runs_its_own_children():
    class Packed(SmallBlock):
        def __getstate__(self):
            return 1, dict(vars(self))

        def __setstate__(self, state):
            vars(self).update(state[1])

    model = ours.convert(Packed(), fuse=True)
    twin = copy.copy(model)
    twin._modules = copy.deepcopy(model._modules)
    twin(torch.randn(5, 4))
    assert (model.bn.num_batches_tracked, twin.bn.num_batches_tracked) == (0, 1)


def test_forward_mode_inside_a_checkpoint():
    from torch.utils.checkpoint import checkpoint

    x, dual = torch.randn(5, 4), torch.autograd.forward_ad

    def tangent(model):  # older checkpoints take no dual argument, so it is made inside
        return dual.unpack_dual(model(dual.make_dual(x, x.flip(0)))).tangent

    with dual.dual_level():
        models = ours.convert(SmallBlock()), SmallBlock()
        torch.testing.assert_close(*(checkpoint(tangent, m, use_reentrant=False) for m in models))
