"""What one rank knows of the others, and the list of checks."""

import copy
from contextlib import contextmanager

import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nbnorm.torch as ours

from ..layers import step
from ..sync_cases import share

SHAPE = (8, 6, 5, 3)
CLOSE = {"rtol": 2e-5, "atol": 2e-5, "check_dtype": False, "check_device": False}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class World:
    def __init__(self, device):
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.splits = {
            1: [(8,)],
            2: [(3, 5), (0, 8), (7, 1)],
            3: [(1, 4, 3), (0, 8, 0), (5, 0, 3)],
        }[self.size]

    def own(self, whole, sizes=None):
        return share(whole, sizes or self.splits[0], self.rank).to(self.device)

    def everyones(self, value):
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def pair(self, model=None, **options):
        """The model synchronised, and stock in float64 on the host."""
        model = model if model is not None else nn.BatchNorm2d(6, **options)
        for parameter in model.parameters():
            nn.init.uniform_(parameter, 0.5, 2)
        return ours.convert(copy.deepcopy(model), sync=True).to(self.device), model.double()

    def assert_same_step(self, model, exact, sizes=None, prepare=lambda x: x):
        """Each rank steps on its share, and `exact` on the whole batch."""
        x, dy = torch.randn(SHAPE) + 2, torch.randn(SHAPE)
        x, dy = (each.to(next(model.buffers(), x).dtype) for each in (x, dy))
        y, dx, *rest = step(model, prepare(self.own(x, sizes)), self.own(dy, sizes))
        want_y, want_dx, *want_rest = step(exact, x.double(), dy.double())
        for gradient in rest[: len(list(exact.parameters()))]:
            dist.all_reduce(gradient)
        expected = [self.own(want_y, sizes), self.own(want_dx, sizes), *want_rest]
        assert_close([y, dx, *rest], expected, **CLOSE)
        return y, dx


@contextmanager
def collectives():
    """The names of those that run inside."""
    names = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "c10d" in operator.namespace:
                names.append(str(operator))
            return operator(*args, **(kwargs or {}))

    with Watcher():
        yield names
