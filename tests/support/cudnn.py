"""What the tests of cuDNN's convolutions and RNNs share."""

import functools
import itertools
from typing import NamedTuple

import hypothesis
import numpy as np

from nbnorm.cudnn import library
from nbnorm.cudnn.graph import engines

NOT_SUPPORTED, EXECUTION_FAILED = 3000, 5000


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


class FakeCudnn:
    """In place of the binary: it computes nothing, and keeps track of descriptors and launches.

    `lists` has the engines that each of the heuristic's lists offers, or None to refuse the list.
    """

    def __init__(self):
        self.lists = {engines.RECOMMENDED: [Engine()], engines.FALLBACK: []}
        self.alive, self.launched, self.calls, self.failing = {}, [], 0, None
        self._pointers = itertools.count(1)
        self.cudnnGetVersion = lambda: 91900
        self.cudnnGetErrorString = lambda status: b"STATUS_%d" % status
        for name in library._ARGUMENTS:
            setattr(self, name, functools.partial(self._call, name))

    def _call(self, name, *arguments):
        if "Destroy" in name:
            del self.alive[arguments[0]]
            return 0
        self.calls += 1
        if self.calls == self.failing:
            return EXECUTION_FAILED
        if "Create" in name:
            pointer = arguments[-1]._obj.value = next(self._pointers)
            self.alive[pointer] = {}
            return 0
        return getattr(self, name.replace("cudnn", "_"), lambda *_: 0)(*arguments) or 0

    def _BackendSetAttribute(self, node, attribute, _type, _count, values):
        self.alive[node][attribute] = values[0]

    def _BackendFinalize(self, node):
        source = self.alive[node].get(engines.HEURISTIC_MODE)
        return NOT_SUPPORTED if self.lists.get(source, []) is None else 0

    def _BackendGetAttribute(self, node, attribute, _type, _room, count, into):
        node = self.alive[node]
        if attribute in (engines.HEURISTIC_RESULTS, engines.CONFIG_ENGINE):
            source = node.get(engines.HEURISTIC_MODE)
            found = [node["engine"]] if source is None else self.lists[source]
            for child, engine in zip(into or (), found, strict=False):
                self.alive[child]["engine"] = engine
        else:
            notes = attribute == engines.ENGINE_NOTES
            found = node["engine"].notes if notes else [self._engine(node).workspace]
            into[: len(found)] = found
        count._obj.value = len(found)

    def _BackendExecute(self, _handle, plan, _pack):
        engine = self._engine(self.alive[plan])
        if engine.refuses:
            return NOT_SUPPORTED
        return self.launched.append(engine)

    def _GetRNNWeightSpaceSize(self, _handle, _network, nbytes):
        nbytes._obj.value = 8

    def _engine(self, plan):
        return self.alive[plan[engines.PLAN_CONFIG]]["engine"]


class Engine(NamedTuple):
    workspace: int = 0
    notes: tuple = ()
    milliseconds: float = 1
    refuses: bool = False  # only when it is launched
