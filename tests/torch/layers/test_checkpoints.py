"""A checkpoint's two runs may take different paths, ours and torch's."""

import contextlib
import copy
import weakref

import pytest

from ...support.blocks import Block
from ...support.layers import SHAPE, on_our_kernels, ours
from ...support.observers import OBSERVERS, Dispatching, checkpointed_gradients

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("observed_runs", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("training", [True, False])
def test_one_run_is_observed(device, training, observer, observed_runs, reentrant):
    torch.manual_seed(0)
    stock = Block(shortcut=True).to(device, torch.float64).train(training)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    models = [ours.convert(copy.deepcopy(stock), fuse=fuse) for fuse in (False, True)]
    expected = checkpointed_gradients(stock, x, reentrant, OBSERVERS[observer], observed_runs)
    for model in models:
        got = checkpointed_gradients(model, x, reentrant, OBSERVERS[observer], observed_runs)
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("affine", [True, False])
def test_the_function_under_a_flop_counter(affine):
    x, weight = (torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in (SHAPE, 6))
    results = []
    for function in (ours.batch_norm, torch.nn.functional.batch_norm):
        arguments = x, None, None, weight if affine else None, None, True
        with FlopCounterMode(display=False):
            y = checkpoint(function, *arguments, use_reentrant=False)
        results.append(torch.autograd.grad(y.sin().sum(), x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("observed", [False, True])
def test_the_layers_input_is_still_freed(observed):
    layer, inputs = ours.BatchNorm2d(6), []

    def function(x):
        inputs.append(weakref.ref((x := x * 2).untyped_storage()))
        return layer(x)

    with Dispatching() if observed else contextlib.nullcontext():
        y = checkpoint(function, torch.randn(SHAPE, requires_grad=True), use_reentrant=False)
    assert on_our_kernels(y) != observed
    assert inputs[0]() is None
