"""PyTorch's own samples for the norms. They run on the CPU only, and need expecttest."""

import copy

import hypothesis
import pytest

import nbnorm

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:torch's .* norm ran")

LAYERS = ["GroupNorm", *(f"{norm}Norm{rank}d" for norm in ("Batch", "Instance") for rank in "123")]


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
    node = y.grad_fn
    if node.name().startswith("Squeeze"):  # an instance norm's input had no batch axis
        node = node.next_functions[0][0]
    assert node.name() == "NbnormBatchNormBackward" or y.numel() == 0


def tensors(args, kwargs):
    return [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "instance_norm"])
def test_the_opinfo_samples(infos, name):
    info = infos[f"nn.functional.{name}"]
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    samples = [sample for sample in samples if sample.kwargs.get("eps", 0) >= 0]  # or we step aside
    assert len(samples) >= 9
    for sample in samples:
        arguments = [copy.deepcopy(((sample.input, *sample.args), sample.kwargs)) for _ in range(2)]
        given = [tensors(*each) for each in arguments]
        differentiable = [[t for t in each if t.requires_grad] for each in given]
        assert_same([getattr(nbnorm.torch, name), info.op], arguments, differentiable)
        assert_close(*given)  # the running statistics


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_the_moduleinfo_samples(infos, name, training):
    info = infos[f"nn.{name}"]
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
    )
    assert len(samples) >= (4 if "Instance" in name else 5)  # all that torch 2.10 has
    for sample in samples:
        made, called = sample.constructor_input, sample.forward_input
        layers = [
            kind(*made.args, **made.kwargs).double().train(training)
            for kind in (getattr(nbnorm.torch, name), info.module_cls)
        ]
        differentiable = [[*called.args, *layer.parameters()] for layer in layers]
        assert_same(layers, [(called.args, called.kwargs)] * 2, differentiable)
        assert_close(*(layer.state_dict() for layer in layers))
