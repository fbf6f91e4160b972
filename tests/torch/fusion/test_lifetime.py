"""A fused model is freed as soon as a stock one is, and its forward may outlive it."""

import copy
import gc
import weakref

import pytest

from ...support import python
from ...support.blocks import Block, SmallBlock, runs_fused
from ...support.layers import SHAPE, ours
from ...support.models import import_torchvision

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def dense_block():
    return import_torchvision().models.densenet._DenseBlock(2, 6, 1, 2, 0.0)


def timms_layer():
    import_torchvision()
    return nn.Sequential(pytest.importorskip("timm.layers").BatchNormAct2d(6))


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("make", [Block, lambda: Block(shortcut=True), dense_block, timms_layer])
def test_del_frees_the_weights(make, copied):
    model = ours.convert(make(), fuse=True)
    model = copy.deepcopy(model) if copied else model
    for training in True, False, True:
        model.train(training)(torch.randn(SHAPE)).sum().backward()
    assert ours.fusions(model)
    references = list(map(weakref.ref, [*model.modules(), *model.parameters(), *model.buffers()]))
    del model
    assert [each() for each in references] == [None] * len(references)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_forward_outlives_its_model(in_a_cycle):
    model, x = ours.convert(SmallBlock(), fuse=True), torch.randn(5, 4)
    model.gain, model.others = 3, [model] * in_a_cycle
    forward, expected, weight = model.forward, model(x), weakref.ref(model.bn.weight)
    del model
    gc.collect()
    assert torch.equal(forward(x), expected)
    assert runs_fused(forward)
    assert forward.__self__.bn.num_batches_tracked == 3
    del forward, expected
    if in_a_cycle:
        gc.collect()
    assert weight() is None


def test_the_guards_grow_linearly_with_the_users_own_children(monkeypatch):
    from nbnorm.torch.fusion import guards

    class Own(nn.Module):
        def forward(self, x):
            return x * 1

    def length_of_guards(count):
        sources = []
        monkeypatch.setattr(guards, "_function", lambda s: sources.append(s) or function(s))
        layers = [each for _ in range(count) for each in (nn.BatchNorm1d(4), nn.ReLU(), Own())]
        assert len(ours.fusions(ours.convert(nn.Sequential(*layers), fuse=True))) == count
        return sum(source.count(" and ") for source in sources)

    function = guards._function
    assert length_of_guards(40) < 2.1 * length_of_guards(20)


KEPT_TO_THE_END = """
import os, sys
from torch import nn
import nbnorm.torch
sys.kept = dict(sys.modules)  # Python then empties their globals before it frees the model
os.model = nbnorm.torch.convert(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), fuse=True)
"""


def test_a_model_that_is_freed_as_python_exits():
    done = python("-c", KEPT_TO_THE_END)
    assert (done.returncode, done.stderr) == (0, "")
