"""Opacus refuses and fixes our layers as it does torch's."""

import copy

import pytest

from ..support import python
from ..support.layers import LAYERS, ours

torch = pytest.importorskip("torch")
ModuleValidator = pytest.importorskip("opacus.validators").ModuleValidator
nn = torch.nn

NORMS = {
    **LAYERS,
    "batch": lambda: nn.BatchNorm2d(6),
    "untracked batch": lambda: nn.BatchNorm1d(6, track_running_stats=False),
    "synchronised": lambda: nn.SyncBatchNorm(6),
}


@pytest.mark.parametrize("name", NORMS)
def test_the_verdict_and_the_fix_are_the_stock_models(name):
    stock = nn.Sequential(NORMS[name](), nn.ReLU())
    model = ours.convert(copy.deepcopy(stock), norms="all", fuse=True)
    assert ModuleValidator.is_valid(model) == ModuleValidator.is_valid(stock)
    assert not ("batch" in name and ModuleValidator.is_valid(model))
    fixed, expected = map(ModuleValidator.fix, (model, stock))
    assert repr(fixed) == repr(expected)
    assert ModuleValidator.is_valid(fixed)


@pytest.mark.parametrize("imports", ["opacus, nbnorm.torch", "nbnorm.torch, opacus"])
def test_either_order_of_imports(imports):
    layer = "nbnorm.torch.BatchNorm2d(4, track_running_stats=False)"
    verdict = f"opacus.validators.ModuleValidator.is_valid({layer})"
    done = python("-c", f"import {imports}; print({verdict})")
    assert done.stdout.split() == ["False"], done.stderr
