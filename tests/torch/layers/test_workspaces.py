"""A repeated call on the default stream finds its partials cleared, with no launch of its own."""

import ctypes
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbnorm.backends import cpu
from nbnorm.kernels.gpu.codegen.variants import CLEAR_PARTIALS
from nbnorm.kernels.gpu.passes import GpuPasses
from nbnorm.kernels.gpu.policy import AUTOMATIC
from nbnorm.kernels.pipeline.plan import bind

from ...support.cards import CARDS
from ...support.layers import ours, step

torch = pytest.importorskip("torch")

SHAPE = 16, 64, 14, 14  # in NHWC, several blocks share a channel
STEPS = 200


class Card:
    """Its kernels do nothing but check their partials, and spoil them."""

    props = CARDS["H100"]

    def __init__(self):
        self.launches = Counter()

    def passes(self, plan, view):
        return GpuPasses(plan, view, (), self, AUTOMATIC)

    def load(self, launch):
        if launch.variant == CLEAR_PARTIALS:
            self._partials = launch.arguments
        (pointer, words), clears = self._partials, launch.variant == CLEAR_PARTIALS

        def start(stream, addresses):
            address = bind(pointer, addresses)
            self.launches["clear" if clears else "other"] += 1
            if clears:
                ctypes.memset(address, 0xFF, 8 * words)
            elif launch.cooperative:
                assert address % 16 == 0
                assert ctypes.string_at(address, 8 * words) == b"\xff" * 8 * words
                ctypes.memset(address, 0, 8 * words)

        return start


def layer_and_inputs(norm, device):
    layer = ours.BatchNorm2d(SHAPE[1]) if norm == "batch" else ours.GroupNorm(8, SHAPE[1])
    shape = SHAPE if norm == "batch" else (2, SHAPE[1], 40, 40)
    x, dy = torch.randn(2, *shape, device=device)
    return layer.to(device), *(each.to(memory_format=torch.channels_last) for each in (x, dy))


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize(("stream", "largest"), [(0, 2**18), (1, 2**18), (0, 8)])
def test_which_calls_clear_their_own(monkeypatch, norm, stream, largest):
    from nbnorm.torch.ops import replay, workspaces

    gpu, batches = Card(), []

    def empty(*arguments):
        batches.append(arguments)
        return replay.empty_on_cuda(*arguments)

    monkeypatch.setattr(cpu, "cpu_passes", lambda: gpu.passes)
    monkeypatch.setattr(replay, "current_stream", lambda device: stream)
    monkeypatch.setattr(replay, "workspaces_of", lambda device: workspaces.Workspaces())
    monkeypatch.setattr(workspaces, "empty_on_cuda", empty)
    monkeypatch.setattr(workspaces, "LARGEST", largest)
    layer, x, dy = layer_and_inputs(norm, "cpu")
    for _ in range(STEPS):
        step(layer, x, dy)
    if stream == 0 and largest > 8:
        assert gpu.launches["clear"] == 2
        assert 2 < len(batches) < STEPS / 4
    else:
        assert (gpu.launches["clear"], batches) == (2 * STEPS, [])


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_threads_that_share_them_get_a_first_calls_bits(no_plans, monkeypatch, norm):
    from nbnorm.torch.ops.workspaces import Workspaces

    taken, take = [], Workspaces.take
    monkeypatch.setattr(Workspaces, "take", lambda *call: taken.append(call) or take(*call))

    def train(_):
        layer, x, dy = layer_and_inputs(norm, "cuda")
        first, *others = (step(layer, x, dy)[:4] for _ in range(STEPS))
        got = [torch.stack(results) for results in zip(*others, strict=True)]
        return all((each == want).all() for each, want in zip(got, first, strict=True))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(train, range(3)))
    assert len(taken) >= 3 * (STEPS - 1)
