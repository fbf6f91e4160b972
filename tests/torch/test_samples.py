"""PyTorch's own samples for batch norm. They run on the CPU only, and need expecttest."""

import copy

import hypothesis
import pytest

import nbnorm

from .test_layers import on_our_kernels

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran")


@pytest.fixture(scope="module")
def infos():
    pytest.importorskip("expecttest")
    # Importing these loads a Hypothesis profile and freezes torch's flags, for the whole process.
    hypothesis.settings.register_profile("before torch", hypothesis.settings.default)
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    hypothesis.settings.load_profile("before torch")
    return {info.name: info for info in reversed([*op_db, *module_db])}


def assert_same(functions, arguments, differentiable):
    """Each function, ours first, gets its own arguments."""
    results = []
    for function, (args, kwargs), inputs in zip(functions, arguments, differentiable, strict=True):
        y = function(*args, **kwargs)
        torch.manual_seed(0)
        gradients = torch.autograd.grad(y, inputs, torch.randn(y.shape, dtype=y.dtype))
        results.append([y, *gradients])
    assert_close(*results)
    y = results[0][0]
    assert on_our_kernels(y) or y.numel() == 0


def tensors(args, kwargs):
    return [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]


def test_the_opinfo_samples(infos):
    info = infos["nn.functional.batch_norm"]
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    assert len(samples) >= 10
    for sample in samples:
        arguments = [copy.deepcopy(((sample.input, *sample.args), sample.kwargs)) for _ in range(2)]
        given = [tensors(*each) for each in arguments]
        differentiable = [[t for t in each if t.requires_grad] for each in given]
        assert_same([nbnorm.torch.batch_norm, info.op], arguments, differentiable)
        assert_close(*given)  # the running statistics


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_the_moduleinfo_samples(infos, name, training):
    info = infos[f"nn.{name}"]
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
    )
    assert len(samples) >= 5
    for sample in samples:
        made, called = sample.constructor_input, sample.forward_input
        layers = [
            kind(*made.args, **made.kwargs).double().train(training)
            for kind in (getattr(nbnorm.torch, name), info.module_cls)
        ]
        differentiable = [[*called.args, *layer.parameters()] for layer in layers]
        assert_same(layers, [(called.args, called.kwargs)] * 2, differentiable)
        assert_close(*(layer.state_dict() for layer in layers))
