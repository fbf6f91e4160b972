"""Enters our layers in the tables of tools that look a layer up by its exact class.

Opacus must refuse and fix ours as it does torch's. Batch norm mixes a batch's samples, so a layer
that it missed would void its privacy guarantee. Quantization would fail.
"""

import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torch import nn

from ._private import FUSER_METHODS, QUANTIZED_CLASSES
from .classes import OUR_CLASSES
from .modules import STOCK_CLASSES, hand_back

VALIDATORS = "opacus.validators"


def register_with_quantization() -> None:
    _enter_in(QUANTIZED_CLASSES)
    for pattern, fuse in list(FUSER_METHODS.items()):
        if (ours := tuple(OUR_CLASSES.get(kind, kind) for kind in pattern)) != pattern:
            FUSER_METHODS[ours] = partial(_fuse_reverted, fuse)


def _fuse_reverted(fuse: Any, is_qat: bool, *modules: nn.Module) -> Any:
    stock = (hand_back(m, "fuse_modules") if type(m) in STOCK_CLASSES else m for m in modules)
    return fuse(is_qat, *stock)


def register_with_opacus() -> None:
    """Now if it has been imported, and otherwise when it is."""
    if validators := sys.modules.get(VALIDATORS):
        _register(validators)
    else:
        sys.meta_path.insert(0, _Finder())


def _register(validators: Any) -> None:
    _enter_in(validators.ModuleValidator.VALIDATORS)
    _enter_in(validators.ModuleValidator.FIXERS)


def _enter_in(table: dict[type, Any]) -> None:
    table.update({ours: table[stock] for stock, ours in OUR_CLASSES.items() if stock in table})


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == VALIDATORS else None
        if spec is not None:
            steps = spec.loader.exec_module, _register
            spec.loader.exec_module = lambda module: [step(module) for step in steps]
        return spec
