"""Other libraries' models."""

import importlib.util

import pytest


def import_torchvision():
    torch = pytest.importorskip("torch")
    if importlib.util.find_spec("torchvision") is None:
        pytest.skip("needs torchvision: install the test-models extra", allow_module_level=True)
    try:
        return importlib.import_module("torchvision")
    except RuntimeError as error:
        if "torchvision::nms does not exist" not in str(error):
            raise
    # Its CUDA build cannot load its operators beside a CPU build of torch, and the import fails
    # unless these two are at least declared. No test calls them.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    return importlib.import_module("torchvision")
