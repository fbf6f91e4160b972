"""What `convert` and `revert` make of subclasses and synchronised layers, in one process."""

import copy
import pickle

import pytest

import nbnorm

from ...support.layers import SHAPE, Doubled, assert_same_step, on_our_kernels

torch = pytest.importorskip("torch")
nn, ours = torch.nn, nbnorm.torch
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran", "error:.*unsynchronised")


class Gentle(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, eps=1e-3, momentum=0.01)

    def extra_repr(self):
        return "gentle"


class AnyRank(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input):
        pass


class NamedSync(nn.SyncBatchNorm):
    pass


class FromOurs(ours.BatchNorm2d):
    pass


class Called(nn.BatchNorm2d):
    def __call__(self, x):
        return 2 * super().__call__(x)


def twins(model):
    return [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model]


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    "kind", [nn.BatchNorm2d, nn.SyncBatchNorm, Gentle, AnyRank, NamedSync, FromOurs]
)
def test_there_and_back(kind, sync):
    layer = kind(6)
    attributes, state = set(vars(layer)), layer.state_dict(keep_vars=True)
    assert ours.convert(ours.convert(layer), sync=sync) is layer
    assert ours.convert(layer, sync=sync) is layer
    now = layer.state_dict(keep_vars=True)
    assert list(now) == list(state)
    assert all(now[key] is state[key] for key in state)
    for twin in twins(layer):
        assert type(twin) is type(layer)
        assert isinstance(twin, ours.SyncBatchNorm) == (sync or issubclass(kind, nn.SyncBatchNorm))
        assert isinstance(twin, kind) or (sync and kind is nn.BatchNorm2d)
        exact = nn.BatchNorm2d(6, twin.eps, twin.momentum).double()
        for training in (True, False):
            y, *_ = assert_same_step(
                twin.train(training), exact.train(training), torch.randn(SHAPE)
            )
            assert on_our_kernels(y)
    for twin in twins(layer):
        assert type(ours.revert(twin)) is kind
        assert set(vars(twin)) == attributes


def test_a_subclass_keeps_its_methods_and_is_fused_traced_and_compiled():
    torch.compiler.reset()
    exact = nn.Sequential(Gentle(6), nn.ReLU())
    model, x = ours.convert(copy.deepcopy(exact), fuse=True), torch.randn(SHAPE)
    assert repr(model) == repr(exact)
    assert all(ours.fusions(twin) == {"0": "relu"} for twin in twins(model))
    assert on_our_kernels(assert_same_step(model, exact.double(), x)[0])
    assert_same_step(torch.fx.symbolic_trace(model), exact, x)
    assert_same_step(torch.compile(model, fullgraph=True, backend="aot_eager"), exact, x)


def parametrized():
    return nn.utils.parametrize.register_parametrization(nn.BatchNorm2d(6), "weight", nn.Tanh())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(6), "has a forward of its own"),
        (lambda: Called(6), "has a forward of its own"),
        (nn.LazyBatchNorm2d, "is lazy"),
        (parametrized, "is parametrized"),
    ],
)
def test_what_stays_unsynchronised_is_announced(make, reason):
    model = nn.Sequential(nn.BatchNorm2d(6), make())
    kind = type(model[1])
    ours.convert(model)
    with pytest.warns(UserWarning, match=f"1 stays unsynchronised: it {reason}"):
        ours.convert(model, sync=True)
    assert [type(layer) for layer in model] == [ours.SyncBatchNorm, kind]


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, Gentle])
def test_a_layer_parametrized_since_is_reverted(kind, sync):
    layer, x = ours.convert(kind(6), sync=sync), torch.randn(SHAPE)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    expected = layer(x)
    y = ours.revert(layer)(x)
    assert not on_our_kernels(y)
    torch.testing.assert_close(y, expected)
    assert type(nn.utils.parametrize.remove_parametrizations(layer, "weight")) is kind


def test_process_groups_are_set_and_kept():
    first, second = object(), object()
    model = nn.Sequential(nn.BatchNorm1d(6), nn.SyncBatchNorm(6, process_group=first))
    assert ours.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(layer) for layer in model] == [ours.SyncBatchNorm] * 2
    assert [layer.process_group for layer in model] == [None, first]
    ours.SyncBatchNorm.convert_sync_batchnorm(model, second)
    assert [layer.process_group for layer in model] == [second, second]
    assert [type(layer) for layer in ours.revert(model)] == [nn.BatchNorm1d, nn.SyncBatchNorm]
    with pytest.raises(ValueError, match="process_group goes with sync=True"):
        ours.convert(model, process_group=first)
    assert type(model[0]) is nn.BatchNorm1d


def test_with_no_process_group_a_synchronised_layer_is_fused_as_a_plain_one():
    stock = nn.Sequential(nn.BatchNorm2d(6), nn.ReLU())
    model = ours.convert(copy.deepcopy(stock), fuse=True, sync=True)
    assert ours.fusions(model) == {"0": "relu"}
    assert on_our_kernels(assert_same_step(model, stock.double(), torch.randn(SHAPE))[0])


def test_with_no_process_group_it_compiles_and_exports_as_a_plain_layer():
    torch.compiler.reset()
    model, x = nn.Sequential(ours.SyncBatchNorm(6, momentum=None)), torch.randn(SHAPE)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, nn.BatchNorm2d(6, momentum=None).double(), x)
    program = torch.export.export(model.eval(), (x,))
    assert torch.ops.aten.batch_norm.default in [node.target for node in program.graph.nodes]


@pytest.mark.parametrize("shape", [(6,), (4, 0, 3), (1, 6)], ids=str)
def test_a_synchronised_layers_errors_are_torchs(shape):
    with pytest.raises(ValueError, match="input") as expected:
        nn.SyncBatchNorm(6)(torch.ones(shape))
    with pytest.raises(ValueError, match="input") as got:
        ours.SyncBatchNorm(6)(torch.ones(shape))
    assert str(got.value) == str(expected.value)
