"""Nothing that a layer saves is misread after a hook on saved tensors."""

import copy
from functools import partial

import pytest

from ...support.blocks import Block
from ...support.layers import LAYERS, SHAPE, channels_last, ours

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
hooks = torch.autograd.graph.saved_tensors_hooks

HOOKS = {
    "half": (lambda t: t.half(), lambda t: t.float()),
    "transposed": (lambda t: t.detach().transpose(0, -1).clone(), lambda t: t.transpose(0, -1)),
    "on the host": (lambda t: (t.device, t.cpu()), lambda packed: packed[1].to(packed[0])),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_block_with_an_add(device, name):
    stock, (x, dy) = Block().to(device), torch.randn(2, *SHAPE, device=device)
    results = []
    for model in ours.convert(copy.deepcopy(stock), fuse=True), stock:
        with hooks(*HOOKS[name]):
            y = model(leaf := x.clone().requires_grad_())
        results.append(torch.autograd.grad(y, [leaf, *model.parameters()], dy))
    assert_close(*results, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("name", HOOKS)
def test_the_function_with_a_residual(device, name):
    x, residual, dy = torch.randn(3, *SHAPE, device=device)
    with hooks(*HOOKS[name]):
        y = ours.batch_norm(
            x, None, None, training=True, activation="relu", residual=residual.requires_grad_()
        )
    assert torch.equal(torch.autograd.grad(y, residual, dy)[0], dy * (y.half() > 0))


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


WRAPPERS = {"checkpoint": partial(checkpoint, use_reentrant=False), "save_on_cpu": offloaded}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_instance_norms_input_is_changed_in_place(device, wrapper):
    def step(layer):
        def function(x):
            x = x * 1
            x += layer(x).sin()
            return x.tanh()

        return torch.autograd.grad(WRAPPERS[wrapper](function, x), [x, layer.weight], dy)

    x, dy = map(channels_last, torch.randn(2, *SHAPE, device=device))
    stock = nn.InstanceNorm2d(6, affine=True).to(device)
    x.requires_grad_()
    layer = ours.convert(copy.deepcopy(stock), norms="all")
    assert_close(step(layer), step(stock), rtol=1e-4, atol=1e-4)


def test_a_tracked_instance_norm_that_ends_a_checkpoint(device):
    stock, x = LAYERS["tracking"]().to(device), torch.randn(SHAPE, device=device) + 3
    layers = ours.convert(copy.deepcopy(stock), norms="all"), stock
    for layer in layers:
        checkpoint(layer, x.requires_grad_(), use_reentrant=False).sin().sum().backward()
    assert_close(*(layer.state_dict() for layer in layers))
