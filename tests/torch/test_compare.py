"""`compare` measures each way, leaves no trace, and gives advice that follows from its figures."""

import copy
import itertools
import random

import numpy as np
import pytest

from ..support.blocks import Block
from ..support.layers import SHAPE, ours

torch = pytest.importorskip("torch")
nn = torch.nn

from nbnorm.torch.reporting.table import Comparison, Row  # noqa: E402
from nbnorm.torch.reporting.trials import WAYS, Trial  # noqa: E402

EAGER = ["stock", "convert"]


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr("nbnorm.torch.reporting.comparison.MOST_ROUNDS", 2)


def test_every_way_on_the_cpu(counts, capsys):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    model, x = ours.convert(Block(), fuse=True), torch.randn(SHAPE, requires_grad=True)
    model.bn1.weight.grad = torch.full((6,), 3.0)
    state = copy.deepcopy(model.state_dict())
    seed()
    with ours.patch_inductor():
        found = ours.compare(model, x, optimizer=lambda tensors: torch.optim.SGD(tensors, 0.01))
    after = draws()
    seed()
    assert after == draws()
    assert counts == [0, 2]
    assert list(found.rows) == [*EAGER, "inductor", "nbnorm"]
    for row in found.rows.values():
        assert row.clock_ms > 0, row.failure
        assert max(row.output_difference, row.gradient_difference) < 1e-5
    assert found.rows["convert"].output_difference > found.rows["stock"].output_difference == 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.bn1.weight.grad.tolist(), model.bn2.weight.grad, x.grad) == ([3] * 6, None, None)
    assert ours.fusions(model)
    assert "compiling Inductor (way 3 of 4)" in capsys.readouterr().err


@pytest.mark.gpu
def test_every_way_on_a_gpu():
    model = nn.Sequential(nn.Conv2d(6, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda()
    with torch.autocast("cuda"):
        found = ours.compare(model, torch.randn(32, 6, 64, 64, device="cuda"))
    assert list(found.rows) == list(WAYS)
    for row in found.rows.values():
        assert not row.failure
        assert min(row.clock_ms, row.device_ms) > 0
        assert row.peak_bytes > 2 * 32 * 8 * 62 * 62
        assert row.output_difference < 2e-3


@pytest.mark.parametrize("inference", [False, True])
def test_keywords_a_loss_and_autocast(inference):
    seen = set()

    class Net(Block):
        def forward(self, x, *, gain):
            y = self.residual(nn.functional.conv2d(x, torch.ones(6, 6, 1, 1))) * gain
            seen.add((y.dtype, gain, self.training, y.requires_grad))
            return {"y": y, "name": "net"}

    losses = []

    def loss(output):
        losses.append(None)
        return output["y"].sum()

    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        model, options = Net().eval(), {"loss": loss, "inference": inference, "ways": EAGER}
        found = ours.compare(model, torch.randn(SHAPE), gain=2, **options)
    assert seen == {(torch.bfloat16, 2, not inference, not inference)}
    assert bool(losses) != inference
    assert (found.rows["convert"].gradient_difference is None) == inference


def test_a_way_that_fails_becomes_a_row():
    class Greedy(Block):
        def forward(self, x):
            if isinstance(self.bn1, ours.BatchNorm2d):
                raise torch.OutOfMemoryError("too much\nand so on")
            return self.residual(x)

    found = ours.compare(Greedy(), torch.randn(SHAPE), ways=EAGER)
    assert "convert(fuse=True)  failed: OutOfMemoryError: too much\n" in str(found)
    assert str(found).endswith("Stock eager PyTorch is best of the ways that were timed.")
    assert str(ours.compare(Greedy(), torch.ones(3), ways=EAGER)).endswith("No way ran.")


def test_a_model_that_draws_numbers_and_has_a_computed_weight():
    with pytest.warns(FutureWarning):
        conv = nn.utils.weight_norm(nn.Conv2d(6, 6, 1))
    model = nn.Sequential(conv, nn.GroupNorm(2, 6), nn.Dropout())
    found = ours.compare(model, torch.randn(SHAPE), ways=EAGER)
    assert (found.is_random, found.norms) == (True, "all")
    assert found.rows["convert"].output_difference < 1e-5


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"ways must be a list of some of .*got \['nbnorm\+graphs"):
        ours.compare(Block(), torch.randn(SHAPE), ways=["nbnorm+graphs"])
    with pytest.raises(ValueError, match="on the CPU or on one GPU, got meta"):
        ours.compare(Block(), torch.randn(SHAPE, device="meta"))


def advice(clocks, norms="batch"):
    rows = {name: Row(clock, 10.0) for name, clock in zip(WAYS, clocks, strict=False)}
    return str(Comparison(rows, norms)).split("\n\n")[1].splitlines()


def test_the_advice():
    assert advice([30, 29, 31, 30, 12, 10.5]) == [
        "With stock eager, the host sets the pace: the GPU idles for 67% of a step.",
        'With backend="nbnorm", CUDA graphs, the GPU sets the pace.',
        'Use backend="nbnorm", CUDA graphs, 2.86x as fast as stock eager:',
        'model = torch.compile(model, backend="nbnorm", mode="reduce-overhead")',
    ]
    assert advice([10.2, 10.1, 10])[-1].startswith("Stock eager PyTorch is best")
    assert advice([12, 10.1, 10], "all")[-1] == (
        'model = nbnorm.torch.convert(model, norms="all", fuse=True)'
    )
    assert advice([14, 13, 12, 10], "all")[-1] == (
        'model = torch.compile(nbnorm.torch.convert(model, norms="all"), backend="nbnorm")'
    )


@pytest.mark.parametrize(("rounds", "warns"), [((100, 200), True), ((200, 202), False)])
def test_an_unsteady_clock_is_pointed_out(monkeypatch, rounds, warns):
    clock = itertools.cycle(rounds)
    monkeypatch.setattr(Trial, "clock_milliseconds", lambda _: next(clock))
    found = ours.compare(Block(), torch.randn(SHAPE), ways=["stock"])
    assert ("the advice may be chance" in str(found)) == warns


def test_a_model_that_its_copies_could_reach():
    model, x = Block(), torch.randn(SHAPE)
    ours.compare(model, x, ways=EAGER, loss=lambda y: y.sum() + model.bn1(x).square().sum())
    assert (model.bn1.weight.grad, model.bn1.num_batches_tracked) == (None, 0)
    model.forward = torch.autocast("cpu")(model.forward)
    with pytest.raises(ValueError, match="call compare before you wrap it"):
        ours.compare(model, x, ways=EAGER)


def test_a_way_that_is_not_finite_is_not_advised():
    rows = {"stock": Row(2.0), "convert": Row(1.0, gradient_difference=float("nan"))}
    assert str(Comparison(rows, is_converted=True)).endswith("nbnorm.torch.revert(model)")
