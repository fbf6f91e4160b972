"""The references that judge cuDNN's convolutions and RNNs agree with PyTorch on the CPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..support.convolution_reference import convolutions
from ..support.cudnn import assert_close, few_examples
from ..support.rnn_reference import GATES, recurrences

torch = pytest.importorskip("torch")


def assert_agree(results, tensors, context):
    exact = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    assert_close(results, exact, dict.fromkeys(exact, 1e-11), context)


@pytest.mark.parametrize("axes", [1, 2, 3])
@few_examples(2)
@given(st.data())
def test_convolution(axes, data):
    problem = data.draw(convolutions(axes))
    x, w, dy = problem.arrays()
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    y = getattr(torch.nn.functional, f"conv{axes}d")(*leaves, **problem.options)
    dx, dw = torch.autograd.grad(y, leaves, torch.tensor(dy))
    results = {
        "y": problem.forward(x, w),
        "dx": problem.backward_data(dy, w),
        "dw": problem.backward_filter(x, dy),
    }
    assert_agree(results, {"y": y, "dx": dx, "dw": dw}, problem)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("mode", GATES)
@few_examples(3)
@given(st.data())
def test_rnn(mode, skip, data):
    problem = data.draw(recurrences(mode, skip))
    parameters, arrays, results = problem.draw()
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(mode, torch.nn.RNN)
    options = {"nonlinearity": mode} if kind is torch.nn.RNN else {}
    sizes = problem.inputs, problem.hidden, problem.layers
    module = kind(*sizes, bidirectional=problem.directions == 2, **options).double()
    identity = np.tile(np.eye(problem.hidden), (GATES[mode], 1))
    skipped = {f"weight_ih{suffix}": identity for suffix in problem.suffixes(0) if skip}
    module.load_state_dict({key: torch.tensor(v) for key, v in (parameters | skipped).items()})

    zeros = np.zeros_like(results["hy"])
    x, hx, cx, dy, dhy, dcy = (
        torch.tensor(arrays.get(name, zeros), requires_grad=True)
        for name in ("x", "hx", "cx", "dy", "dhy", "dcy")
    )
    lengths = problem.lengths or [problem.steps] * problem.batch
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    packed, last = module(packed, (hx, cx) if mode == "lstm" else hx)
    y, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, total_length=problem.steps)
    hy, cy = last if mode == "lstm" else (last, cx)
    torch.autograd.backward([y, hy, cy], [dy, dhy, dcy])
    tensors = {"y": y, "hy": hy, "dx": x.grad, "dhx": hx.grad}
    tensors |= {"cy": cy, "dcx": cx.grad} if mode == "lstm" else {}
    tensors |= {key: module.get_parameter(key).grad for key in parameters}
    assert_agree(results, tensors, problem)
