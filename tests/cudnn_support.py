"""What the tests of cuDNN's convolutions and RNNs share."""

import hypothesis
import numpy as np


def few_examples(share):
    """cuDNN takes a while over each new shape, so there are fewer, and a fault is not shrunk."""
    phases = hypothesis.Phase.explicit, hypothesis.Phase.generate
    examples = hypothesis.settings().max_examples // share
    return hypothesis.settings(max_examples=examples, phases=phases)


def assert_close(results, exact, allowed, context):
    """By name. A failure lists every result, so that one run shows which of them are wrong."""
    assert {name: value.shape for name, value in results.items()} == {
        name: value.shape for name, value in exact.items()
    }
    errors = {name: np.abs(results[name].astype(np.float64) - exact[name]) for name in exact}
    right = {name: errors[name] <= allowed[name] for name in exact}
    lines = [
        f"{name}: {(~right[name]).sum()} of {error.size} wrong, worst {error.max():.3g} at "
        f"{tuple(map(int, np.unravel_index(error.argmax(), error.shape)))}, "
        f"allowed {allowed[name]:.3g}"
        for name, error in errors.items()
    ]
    assert all(each.all() for each in right.values()), "\n".join([str(context), *lines])


def sliced(host):
    """The same values and memory order, with gaps, and with the last axis backwards."""
    spaced = np.empty_like(host, shape=(*host.shape[:-1], 2 * host.shape[-1]))[..., ::-2]
    spaced[...] = host
    return spaced
