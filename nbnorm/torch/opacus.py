"""Has Opacus refuse and fix our layers as it does torch's, which it looks up by their exact class.

Batch norm mixes a batch's samples, so a layer that Opacus missed would void its privacy guarantee.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torch import nn

from .classes import OUR_CLASSES
from .sync import SyncBatchNorm

VALIDATORS = "opacus.validators"


def register_with_opacus() -> None:
    """Now if it has been imported, and otherwise when it is."""
    if validators := sys.modules.get(VALIDATORS):
        _register(validators)
    else:
        sys.meta_path.insert(0, _Finder())


def _register(validators: Any) -> None:
    pairs = {**OUR_CLASSES, nn.SyncBatchNorm: SyncBatchNorm}
    for table in validators.ModuleValidator.VALIDATORS, validators.ModuleValidator.FIXERS:
        table.update({ours: table[stock] for stock, ours in pairs.items() if stock in table})


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == VALIDATORS else None
        if spec is not None:
            steps = spec.loader.exec_module, _register
            spec.loader.exec_module = lambda module: [step(module) for step in steps]
        return spec
