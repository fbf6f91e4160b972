"""Ways to watch a model, each of which sends its norms to torch."""

import contextlib

import pytest

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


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


def checkpointed_gradients(model, x, reentrant, observe, observed_runs):
    runs, x = iter([0, 1, 1]), x.clone().requires_grad_()

    def function(x):
        with observe(model) if next(runs) in observed_runs else contextlib.nullcontext():
            return model(x)

    loss = checkpoint(function, x, use_reentrant=reentrant).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, [p.grad for p in model.parameters()], list(model.buffers())
