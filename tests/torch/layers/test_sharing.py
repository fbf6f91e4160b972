"""One process among others, or on a GPU that is not the current one."""

import copy
from contextlib import contextmanager

import pytest

from nbnorm.kernels.pipeline.plan import AMONG_RANKS
from nbnorm.kernels.pipeline.request import Request

from ...support.blocks import Block
from ...support.layers import SHAPE, assert_same_step, ours, pair, step

torch = pytest.importorskip("torch")
dist = torch.distributed


@contextmanager
def fake_group(size):
    """Every other rank has this one's data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_only_a_rank_among_others_leaves_a_margin(repeating, monkeypatch, no_plans):
    margins, plan = [], Request.plan
    monkeypatch.setattr(Request, "plan", lambda self: margins.append(self.margin) or plan(self))
    (layer, exact), x = pair(repeating), torch.randn(SHAPE, device=repeating)
    with torch.autograd.set_multithreading_enabled(False):  # another thread has plans of its own
        assert_same_step(layer, exact, x)
        for size in 1, 2, 1, 2:
            with fake_group(size):
                assert_same_step(layer, exact, x)
    assert margins == ["0", "0", AMONG_RANKS, AMONG_RANKS]


def test_a_synchronised_step_is_planned_once(repeating, monkeypatch):
    from nbnorm.torch.ops import launches

    stock, (x, dy) = Block().to(repeating), torch.randn(2, *SHAPE, device=repeating)
    model = ours.convert(copy.deepcopy(stock), fuse=True, sync=True)
    with fake_group(2):
        step(model, x, dy)
        for name in "run_moments", "run_forward", "run_backward":
            monkeypatch.delattr(launches, name)
        got = step(model, x * 2, dy)
    torch.testing.assert_close(got[:-6], step(stock, x * 2, dy)[:-6], rtol=1e-4, atol=1e-4)
    assert model.bn1.num_batches_tracked == 2


def group_names():
    return list(dist.distributed_c10d._world.pg_names.values())


@pytest.mark.parametrize("compiles", [False, True])
def test_each_world_gets_one_group_of_ours_at_its_first_gather(compiles):
    torch.compiler.reset()
    model, x = ours.convert(pair()[0], sync=True), torch.randn(SHAPE)
    program = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
    for _ in range(2):
        with fake_group(2):
            ours.report(ours.convert(copy.deepcopy(model), sync=True), x)
            model.eval()(x)
            model.train()
            assert group_names() == ["0"]
            for _ in range(2):
                step(program, x, x)
            assert group_names() == ["0", "nbnorm"]
            assert dist.new_group().group_name == "1"


def test_a_graph_names_our_group_for_the_world_and_any_other_as_it_is():
    from nbnorm.torch.ops.library import NORM

    def backend(graph, inputs):
        names.extend(node.args[-3] for node in graph.graph.nodes if node.target is NORM)
        return graph

    torch.compiler.reset()
    with fake_group(3):
        groups, names = [None, dist.new_group([0, 1]), dist.group.WORLD, dist.new_group()], []
        model = torch.nn.Sequential(*(ours.SyncBatchNorm(6, process_group=g) for g in groups))
        torch.compile(model, backend=backend, fullgraph=True)(torch.randn(SHAPE))
    assert names == ["nbnorm", "1", "nbnorm", "2"]


@pytest.mark.parametrize("kind", [torch.Tensor, type("Tagged", (torch.Tensor,), {})])
def test_a_synchronised_shortcut_with_no_other_ranks(device, kind):
    stock = Block(lambda: torch.nn.Conv2d(6, 6, 1), shortcut=True).to(device, torch.float64)
    model = ours.convert(copy.deepcopy(stock), fuse=True, sync=True)
    x, dy = torch.randn(2, *SHAPE, device=device, dtype=torch.float64)
    got, expected = (step(each, x.as_subclass(kind), dy) for each in (model, stock))
    torch.testing.assert_close(got, expected)
    assert type(got[0]) is kind


def test_a_call_on_another_gpu_is_repeated_there(card, monkeypatch):
    from nbnorm.torch.ops import launches

    entered = []

    @contextmanager
    def device(index):
        entered.append(index)
        yield

    monkeypatch.setattr(launches, "_gpu_of", lambda tensor: 1)
    monkeypatch.setattr(torch.cuda, "device", device)
    layers = pair()
    for _ in range(2):
        assert_same_step(*layers, torch.randn(SHAPE))
    assert (card.repeats, entered) == (2, [1, 1])
