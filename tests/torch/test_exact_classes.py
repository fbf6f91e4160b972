"""Tools that know a layer by its exact class treat ours as they do torch's."""

import copy

import pytest

from ..support import python
from ..support.layers import LAYERS, SHAPE, ours

torch = pytest.importorskip("torch")
nn = torch.nn

NORMS = {
    **LAYERS,
    "batch": lambda: nn.BatchNorm2d(6),
    "untracked batch": lambda: nn.BatchNorm1d(6, track_running_stats=False),
    "synchronised": lambda: nn.SyncBatchNorm(6),
}


@pytest.mark.parametrize("name", NORMS)
def test_opacus_refuses_and_fixes_the_same(name):
    ModuleValidator = pytest.importorskip("opacus.validators").ModuleValidator
    stock = nn.Sequential(NORMS[name](), nn.ReLU())
    model = ours.convert(copy.deepcopy(stock), norms="all", fuse=True)
    assert ModuleValidator.is_valid(model) == ModuleValidator.is_valid(stock)
    assert not ("batch" in name and ModuleValidator.is_valid(model))
    fixed, expected = map(ModuleValidator.fix, (model, stock))
    assert repr(fixed) == repr(expected)
    assert ModuleValidator.is_valid(fixed)


@pytest.mark.parametrize("imports", ["opacus, nbnorm.torch", "nbnorm.torch, opacus"])
def test_opacus_in_either_order_of_imports(imports):
    pytest.importorskip("opacus")
    layer = "nbnorm.torch.BatchNorm2d(4, track_running_stats=False)"
    verdict = f"opacus.validators.ModuleValidator.is_valid({layer})"
    done = python("-c", f"import {imports}; print({verdict})")
    assert done.stdout.split() == ["False"], done.stderr


def stock_and_converted():
    inner = nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.ReLU())
    stock = nn.Sequential(inner, nn.GroupNorm(2, 6))
    stock(torch.randn(SHAPE) + 1)
    return stock, ours.convert(copy.deepcopy(stock), norms="all", fuse=True)


def prepare_fx(model):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    return quantize_fx.prepare_fx(model.eval(), get_default_qconfig_mapping(), (torch.ones(SHAPE),))


FUSED = [["0.0", "0.1", "0.2"]]
TOOLS = {
    "script": lambda model: torch.jit._script.script(model.eval()),  # 2.16 does not export it
    "fuse_modules": lambda model: torch.ao.quantization.fuse_modules(model.eval(), FUSED)[0],
    "fuse_modules_qat": lambda model: torch.ao.quantization.fuse_modules_qat(model, FUSED)[0],
    "prepare_fx": prepare_fx,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_scripting_and_quantization(tool):
    (stock, model), x = stock_and_converted(), torch.randn(SHAPE)
    with pytest.warns(UserWarning, match=r"nbnorm\.torch\.revert"):
        got = TOOLS[tool](model)
    expected = TOOLS[tool](stock)
    assert repr(got) == repr(expected)
    assert torch.equal(got(x), expected(x))


@pytest.mark.parametrize("tool", ["script", "prepare_fx"])
def test_a_synchronised_layer_is_refused_with_advice(tool):
    with pytest.raises(RuntimeError, match=r"call nbnorm\.torch\.revert first"):
        TOOLS[tool](nn.Sequential(ours.SyncBatchNorm(6)))


def test_eager_quantization_of_a_lone_layer():
    quantization, x = torch.ao.quantization, torch.randn(SHAPE)

    def quantized(layer):
        model = quantization.QuantWrapper(layer).eval()
        model.qconfig = quantization.default_qconfig
        (prepared := quantization.prepare(model))(x)
        return quantization.convert(prepared)

    assert torch.equal(quantized(ours.BatchNorm2d(6))(x), quantized(nn.BatchNorm2d(6))(x))
