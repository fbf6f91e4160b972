"""Whichever way a random program gets to our kernels, it gives stock eager PyTorch's results."""

import re
from contextlib import nullcontext
from functools import partial

import hypothesis
import pytest

import nbnorm

from ..support import long_run

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from nbnorm.torch.compiler import backend  # noqa: E402

from ..support.compiling import inductor_without_code_generation  # noqa: E402
from ..support.programs import programs  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:torch's .* norm ran", "ignore:None of the inputs")
CHANGED_INPUT = re.compile(r"modified by an inplace operation: \[\S+ \[\d+, \d+, \d+, \d+\]")


def examples(quick, long):
    checks = list(hypothesis.HealthCheck)
    return hypothesis.settings(
        max_examples=long if long_run() else quick, suppress_health_check=checks
    )


def reject_if_ill_conditioned(program, layer, inputs, y):
    """A channel that is nearly constant magnifies rounding, so stock PyTorch is no reference."""
    hypothesis.assume(not (y.abs() < 1e-9).any())  # rounding decides whether a ReLU is on
    if program.hooks == "floats in single":
        spread, mean = torch.std_mean(inputs[0], (0, 2, 3))
        hypothesis.assume(bool((spread > 0.01 * mean.abs()).all()))


def reject_unless_alike(program, results, other_results):
    """Where stock PyTorch disagrees with itself, it is no reference."""
    try:
        assert_alike(program, results, other_results)
    except AssertionError:
        hypothesis.reject()


def reject_if_hardswish_rounds(program, on_gpu):
    """Torch's float64 hardswish has only float32's accuracy on a GPU. A few programs show that."""
    on_cpu = program.run(program.network("cpu", checkpoints=False), hooks=False)
    reject_unless_alike(program, tree_map_only(torch.Tensor, torch.Tensor.cpu, on_gpu), on_cpu)


def reject_if_the_hooks_round(program, device, plain):
    """A gradient that cancels among large terms shows the rounding of the saved tensors."""
    reject_unless_alike(program, program.run(program.network(device, checkpoints=False)), plain)


def reject_if_inductor_fails(program, device, expected):
    """Plain Inductor's backward may read a tensor that has changed since the forward read it."""
    torch.compiler.reset()
    network = program.network(device)
    network.compile()
    try:
        reject_unless_alike(program, program.run(network), expected)
    except RuntimeError:
        hypothesis.reject()


def stock_results(program, device, checkpoints=True):
    """Hooks and checkpoints switch off torch's check of saved tensors, so it first runs without."""
    network = program.network(device, checkpoints=False)
    for block in network.children():
        block.norm.register_forward_hook(partial(reject_if_ill_conditioned, program))
    try:
        plain = program.run(network, hooks=False)
        tensors = [each.nan_to_num(0, 0, 0) for each in tree_leaves(plain) if each is not None]
        # Among larger terms, a sum that cancels is off by more than the tolerance in float64.
        hypothesis.assume(all(each.abs().max() < 1e8 for each in tensors))
        if device != "cpu" and "hardswish" in program.source and not program.autocast:
            reject_if_hardswish_rounds(program, plain)
        if program.hooks == "floats in single":
            reject_if_the_hooks_round(program, device, plain)
        return program.run(program.network(device)) if checkpoints else plain
    except RuntimeError:
        hypothesis.reject()


def our_results(program, network):
    """Our backward refuses a changed input even where torch's has a copy, as the manual says."""
    try:
        return program.run(network)
    except RuntimeError as error:
        hypothesis.assume(not ("h +=" in program.source and CHANGED_INPUT.search(str(error))))
        raise


def assert_alike(program, got, expected):
    def comparable(tensor):  # a NaN will do for an infinity
        tensor = tensor.detach().nan_to_num(1e30, 1e30, 1e30)
        return torch.zeros_like(tensor) if program.autocast else tensor

    got, expected = tree_map_only(torch.Tensor, comparable, (got, expected))
    tolerance = 2e-3 if program.hooks == "floats in single" else 1e-6
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("fuse", [False, True])
@examples(quick=150, long=5000)
@hypothesis.given(program=programs())
def test_converted(device, fuse, program):
    expected = stock_results(program, device)
    network = nbnorm.torch.convert(program.network(device), norms="all", fuse=fuse)
    got = our_results(program, network)
    assert_alike(program, got, expected)
    if not any(norm in program.source for norm in ("GroupNorm", "InstanceNorm", ".mT")):
        assert strides_of(got) == strides_of(expected)


def strides_of(results):
    ys = [y for step in results.values() for y in step["y"]]
    return [[step for n, step in zip(y.shape, y.stride(), strict=True) if n > 1] for y in ys]


CONVERSIONS = {
    "stock": lambda network: network,
    "patched Inductor": lambda network: network,
    "converted": partial(nbnorm.torch.convert, norms="all", fuse=True),
    "kept": partial(nbnorm.torch.convert, keep_when_compiled=True),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
@examples(quick=6, long=150)
@hypothesis.given(program=programs(compiled=True))
def test_compiled(device, conversion, program):
    # A compiled checkpoint updates the running statistics once, as if it were not there.
    # But a stock layer with no momentum breaks the graph, and the checkpoint then runs eagerly.
    breaks = conversion in ("stock", "patched Inductor") and "momentum=None" in program.source
    hypothesis.assume(not (breaks and "checkpoint(" in program.source))
    expected = stock_results(program, device, checkpoints=False)
    torch.compiler.reset()
    network = CONVERSIONS[conversion](program.network(device))
    patched = conversion == "patched Inductor"
    with nullcontext() if long_run() else inductor_without_code_generation():
        try:
            with nbnorm.torch.patch_inductor() if patched else nullcontext():
                network.compile(backend="inductor" if patched else backend)
                assert_alike(program, our_results(program, network), expected)
        except (AssertionError, RuntimeError):
            reject_if_inductor_fails(program, device, expected)
            raise
