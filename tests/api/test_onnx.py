"""ONNX's own BatchNormalization cases, from the installed package."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.helper import get_attribute_value

from nbnorm.backends import BY_NAME
from nbnorm.testing.oracle.cases import Case

from ..simulator import Simulator


@pytest.fixture(scope="module")
def onnx_cases():
    with warnings.catch_warnings(action="ignore"):  # it builds every operator's cases
        return collect_testcases("BatchNormalization")


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(BY_NAME["cpu"], id="cpu"),
        pytest.param(Simulator(), id="simulator"),
        pytest.param(BY_NAME["cuda"], id="cuda", marks=pytest.mark.gpu),
        pytest.param(BY_NAME["cudnn"], id="cudnn", marks=pytest.mark.cudnn),
    ],
)
def test_the_node_cases(onnx_cases, backend):
    modes = set()
    for theirs in onnx_cases:
        (node,) = theirs.model.graph.node
        attributes = {entry.name: get_attribute_value(entry) for entry in node.attribute}
        options = {
            "training": bool(attributes.get("training_mode", 0)),
            "eps": attributes.get("epsilon", 1e-5),
            "momentum": 1 - attributes.get("momentum", 0.9),  # ONNX's weights the old value
            "running_ddof": 0,
        }
        for (x, *parameters), expected in theirs.data_sets:
            case = Case(x, x, *parameters, options=options)
            results = case.run(backend, backend.on_host, None if backend.on_host else "cuda")
            for name, array in zip(("y", "running_mean", "running_var"), expected, strict=False):
                np.testing.assert_allclose(
                    results[name], array, theirs.rtol, theirs.atol, err_msg=theirs.name
                )
            modes.add(options["training"])
    assert modes == {True, False}
