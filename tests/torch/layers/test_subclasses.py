"""A tensor subclass that overrides only `__torch_function__` runs fused, and has the last word."""

import copy

import pytest

from ...support.blocks import Block, with_forward
from ...support.layers import LAYERS, SHAPE, operators, ours
from ...support.models import import_torchvision
from ...support.observers import OBSERVERS, checkpointed_gradients

torch = pytest.importorskip("torch")
nn, F, Tensor, assert_close = (
    torch.nn,
    torch.nn.functional,
    torch.Tensor,
    torch.testing.assert_close,
)
pytestmark = pytest.mark.filterwarnings("error:torch's .* norm ran")

NORMS = F.batch_norm, F.group_norm, F.instance_norm
ADDS = Tensor.add, Tensor.add_


class Plain(Tensor):
    pass


class Tracked(Tensor):
    """It lists the calls that led to it, from its first tracked argument on."""

    history = ()

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        y = super().__torch_function__(function, kinds, args, kwargs)
        if isinstance(y, Tracked):
            source = next(each for each in args if isinstance(each, Tracked))
            y.history = (*source.history, function.__name__)
        return y


def meta_tensor(x):
    return pytest.importorskip("monai.data").MetaTensor(x, meta={"patient": 7})


def image(x):
    import_torchvision()
    return pytest.importorskip("torchvision.tv_tensors").Image(x)


WRAPPERS = {
    "plain": lambda x: x.as_subclass(Plain),
    "tracked": lambda x: x.as_subclass(Tracked),
    "MetaTensor": meta_tensor,
    "Image": image,
}


def step(model, x, wrap):
    leaf = x.clone().requires_grad_()
    y = model(wrap(leaf * 1))
    facts = type(y), getattr(y, "history", None), getattr(y, "meta", {}).get("patient")
    y = y.as_subclass(Tensor)
    names = operators(y)
    gradients = torch.autograd.grad(y.sin().sum(), [leaf, *model.parameters()], allow_unused=True)
    return facts, names, [y, *gradients, *model.buffers()]


def compare(stock, wrap, device="cpu"):
    """Two steps. Returns the names of the nodes of each."""
    model = ours.convert(copy.deepcopy(stock.to(device, torch.float64)), norms="all", fuse=True)
    nodes = []
    for x in torch.randn(2, *SHAPE).to(device, torch.float64):
        (facts, names, got), (expected_facts, _, expected) = (
            step(each, x, wrap) for each in (model, stock)
        )
        assert facts == expected_facts
        assert_close(got, expected)
        nodes.append(names)
    return nodes


@pytest.mark.parametrize("norm", ["batch", "group", "tracking"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_block_is_fused(device, wrapper, norm):
    block = Block()
    if norm != "batch":
        block.bn1, block.bn2 = LAYERS[norm](), LAYERS[norm]()
    for names in compare(block, WRAPPERS[wrapper], device):
        assert names.count("NbnormBatchNormBackward") == 2
        assert not {"ReluBackward0", "AddBackward0"} & {*names}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.bn1(x),
        lambda self, x: F.leaky_relu(x + self.bn1(x * 2), 0.3),
        lambda self, x: F.silu(F.dropout(self.bn1(x), 0.0)),
    ],
)
def test_other_forwards(wrapper, forward):
    for names in compare(with_forward(forward), WRAPPERS[wrapper]):
        assert "NbnormBatchNormBackward" in names
        assert not {"LeakyReluBackward0", "SiluBackward0"} & {*names}


def test_timms_layer():
    import_torchvision()
    layer = pytest.importorskip("timm.layers").BatchNormAct2d(6)
    for names in compare(layer, WRAPPERS["tracked"]):
        assert ("NbnormBatchNormBackward" in names, "ReluBackward0" in names) == (True, False)


def test_the_function():
    x = torch.randn(SHAPE, requires_grad=True)
    y = ours.group_norm(x.as_subclass(Tracked), 2, activation="relu", residual=x)
    assert y.history == ("group_norm", "add", "relu")
    assert "ReluBackward0" not in operators(y)
    assert_close(y.as_subclass(Tensor), F.relu(F.group_norm(x, 2) + x))


def hidden(compute):
    with torch._C.DisableTorchFunction():
        return compute()


# Each is given torch's own handling of the call, and the call's first argument.
OVERRIDES = {
    "replaces it": lambda default, x: x.as_subclass(Tensor).tanh().as_subclass(type(x)),
    "skips it": lambda default, x: x,
    "changes its result": lambda default, x: default() - 1,
    "changes its result in place": lambda default, x: default().sub_(1),
    "reads its input afterwards": lambda default, x: default() + 0.5 * x,
    "reads its input first": lambda default, x: x.mean() * default(),
    "replaces it unseen": lambda default, x: hidden(x.tanh).as_subclass(type(x)),
    "changes its result unseen": lambda default, x: hidden(default().neg).as_subclass(type(x)),
    "changes it in place unseen": lambda default, x: hidden(default().neg_),
    "runs it unseen": lambda default, x: hidden(default),
}


@pytest.mark.parametrize(
    "handled", [NORMS, ADDS, (F.leaky_relu,)], ids=["norm", "add", "activation"]
)
@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_wins(name, handled):
    class Overriding(Tensor):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            def default():
                return super(Overriding, cls).__torch_function__(function, kinds, args, kwargs)

            if function not in handled:
                return default()
            with torch._C.DisableTorchFunctionSubclass():
                return OVERRIDES[name](default, args[0]).as_subclass(cls)

    model = with_forward(lambda self, x: F.leaky_relu(self.bn1(x) + x, 0.25))
    compare(model, lambda x: x.as_subclass(Overriding))


def test_an_override_sees_the_norms_own_values():
    least = []

    class Watching(Tensor):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            y = super().__torch_function__(function, kinds, args, kwargs)
            if function is F.batch_norm:
                least.append(y.as_subclass(Tensor).min().item())
            return y

    compare(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()), lambda x: x.as_subclass(Watching))
    assert least[::2] == pytest.approx(least[1::2])
    assert max(least) < 0


def test_a_subclass_that_dispatches_stays_with_torch():
    from torch.testing._internal.two_tensor import TwoTensor

    model, x = ours.convert(Block(), fuse=True), torch.randn(SHAPE)
    y = model.eval()(TwoTensor(x, x * 2))
    assert "NbnormBatchNormBackward" not in operators(y)
    assert_close(y.b, model(x * 2))


@pytest.mark.parametrize("observed_runs", [[], [0], [1]], ids=str)
def test_in_a_checkpoint(observed_runs):
    stock, x = Block().double(), torch.randn(SHAPE).double().as_subclass(Plain)
    models = ours.convert(copy.deepcopy(stock), fuse=True), stock
    observe = OBSERVERS["dispatch mode"]
    assert_close(*(checkpointed_gradients(m, x, False, observe, observed_runs) for m in models))


def test_inference_mode_and_the_report():
    stock, x = Block().eval(), torch.randn(SHAPE).as_subclass(Tracked)
    model = ours.convert(copy.deepcopy(stock), fuse=True)
    with torch.inference_mode():
        assert_close(model(x), stock(x))
    assert [each.fused for each in ours.report(model, x).layers.values()] == ["relu", "add+relu"]


class Doubling(Tensor):
    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        y = super().__torch_function__(function, kinds, args, kwargs)
        return y * 2 if function is F.batch_norm else y


@pytest.mark.parametrize("wrap", [WRAPPERS["plain"], image, lambda x: x.as_subclass(Doubling)])
def test_compiled(wrap, counts):
    stock, x = with_forward(lambda self, x: F.relu(self.bn1(x * 2) + x.sin())), torch.randn(SHAPE)
    model = torch.compile(copy.deepcopy(stock), backend=ours.compiler.backend)
    # That check refuses a subclass to the operators that stand in for Inductor's code here.
    config, check = torch._functorch.config, "check_custom_op_aliasing"  # torch 2.10 lacks it
    with config.patch({check: False} if hasattr(config, check) else {}):
        (facts, _, got), (expected_facts, _, expected) = (step(m, x, wrap) for m in (model, stock))
    assert facts == expected_facts
    assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert sum(counts) == 1


def test_a_compiled_graphs_own_input():
    def forward(x):
        first = F.group_norm(x, 2) + torch.utils.checkpoint.checkpoint(
            F.group_norm, x, 3, use_reentrant=False
        )
        return F.relu(F.group_norm(first, 2) + x)

    x = torch.randn(SHAPE).as_subclass(Plain)
    assert_close(torch.compile(forward, backend=ours.compiler.backend)(x), forward(x))
