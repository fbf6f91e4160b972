"""A checkpoint's two runs may take different paths, ours and torch's."""

import contextlib
import copy
import weakref

import pytest

from .test_fusion import Block
from .test_layers import SHAPE, on_our_kernels, ours

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Dispatching(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        return function(*args, **kwargs or {})


OBSERVERS = {
    "hook": lambda model: model.bn2.register_forward_hook(lambda *_: None),
    "function mode": lambda model: Passing(),
    "dispatch mode": lambda model: Dispatching(),
}


def gradients(model, x, reentrant, observe, observed_runs):
    runs, x = iter([0, 1, 1]), x.clone().requires_grad_()

    def function(x):
        with observe(model) if next(runs) in observed_runs else contextlib.nullcontext():
            return model(x)

    loss = checkpoint(function, x, use_reentrant=reentrant).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, [p.grad for p in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("observed_runs", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("training", [True, False])
def test_one_run_is_observed(device, training, observer, observed_runs, reentrant):
    torch.manual_seed(0)
    stock = Block(shortcut=True).to(device, torch.float64).train(training)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    models = [ours.convert(copy.deepcopy(stock), fuse=fuse) for fuse in (False, True)]
    expected = gradients(stock, x, reentrant, OBSERVERS[observer], observed_runs)
    for model in models:
        got = gradients(model, x, reentrant, OBSERVERS[observer], observed_runs)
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
