"""Synchronised models: fused, compiled, wrapped, and with ranks that go different ways."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbnorm.torch as ours
from nbnorm.torch import sync
from nbnorm.torch.compiler import backend

from ..blocks import Block
from ..compiling import Traced, inductor_without_code_generation
from ..layers import operators, step
from ..models import import_torchvision
from .world import SHAPE, check, collectives


def network():
    """Its layers have the same width, so a gather that is out of step gives no error."""
    return nn.Sequential(Block(), Block(shortcut=True)).double()


def fused_pair(world, model=None):
    model, exact = world.pair(network() if model is None else model)
    return ours.convert(model, fuse=True), exact


def compiled(model, how=backend):
    torch.compiler.reset()
    return torch.compile(model, backend=how, fullgraph=True, dynamic=False)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@check
def fused(world):
    model, exact = fused_pair(world)
    assert ours.fusions(model) == {"0.bn1": "relu", "0.bn2": "add+relu", "1.bn1": "relu"}
    for sizes in world.splits * 2:  # a rank with no samples runs unfused
        y, _ = world.assert_same_step(model, exact, sizes)
        assert len(y) == 0 or operators(y).count("ReluBackward0") == 1


@check
def a_shortcut_is_fused_in_place_of_the_last_layer(world):
    """With a hook, one rank runs unfused."""
    block = Block(lambda: nn.Conv2d(6, 6, 1, bias=False), shortcut=True).double()
    model, exact = fused_pair(world, block)
    assert ours.fusions(model) == {"bn1": "relu", "downsample.1": "add+relu"}
    for sizes in world.splits:
        y, _ = world.assert_same_step(model, exact, sizes)
        assert len(y) == 0 or "ReluBackward0" not in operators(y)
    for module in model.downsample, model.downsample[1], model.bn2:
        seen = []
        hook = module.register_forward_hook(lambda *call, seen=seen: seen.append(call))
        if world.rank > 0:
            hook.remove()
        world.assert_same_step(model, exact)
        assert len(seen) == (world.rank == 0)
        hook.remove()
    for each in model, exact:
        each.downsample.append(nn.Tanh())
    world.assert_same_step(model, exact)
    assert ours.fusions(model) == {"bn1": "relu"}


@check
def fused_before_it_is_synchronised(world):
    stock = nn.Sequential(nn.BatchNorm2d(6), nn.SiLU())
    models = [ours.convert(copy.deepcopy(stock), fuse=True).to(world.device) for _ in range(2)]
    ours.convert(models[0], sync=True)
    ours.convert(models[1][0], sync=True)
    for model in models:
        world.assert_same_step(model, copy.deepcopy(stock).double())
        assert ours.fusions(model) == {"0": "silu"}


@check
def one_rank_is_not_fused(world):
    class Tagged(torch.Tensor):
        pass

    model, exact = fused_pair(world)
    first = world.rank == 0
    world.assert_same_step(model, exact, prepare=lambda x: x.as_subclass(Tagged) if first else x)
    with collectives() if first else nullcontext():
        world.assert_same_step(model, exact)
    for block in model if first else ():
        block.bn2.register_forward_hook(lambda *_: None)
    world.assert_same_step(model, exact)


@check
def only_the_other_addend_needs_a_gradient(world):
    class Adding(nn.Module):
        def __init__(self):
            super().__init__()
            self.bn = nn.BatchNorm2d(6, affine=False)

        def forward(self, x):
            return torch.relu(self.bn(x.detach()) + x)

    model, exact = fused_pair(world, Adding())
    assert ours.fusions(model) == {"bn": "add+relu"}
    for sizes in world.splits:
        world.assert_same_step(model, exact, sizes)


@check
def timms_layers(world):
    import_torchvision()
    norm_act = pytest.importorskip("timm.layers.norm_act")
    stock = nn.Sequential(norm_act.BatchNormAct2d(6, act_layer=nn.SiLU))
    for made in copy.deepcopy(stock), norm_act.convert_sync_batchnorm(copy.deepcopy(stock)):
        model = ours.convert(made, fuse=True, sync=True).to(world.device)
        exact = copy.deepcopy(stock).double()
        assert ours.fusions(model) == {"0": "silu"}
        for sizes in world.splits:
            y, _ = world.assert_same_step(model, exact, sizes)
            assert len(y) == 0 or y.grad_fn.name() == "NbnormBatchNormBackward"
        world.assert_same_step(compiled(model, traced := Traced()), exact)
        assert traced.fused == ["silu"]


@check
def compiled_whole(world):
    model, exact = world.pair(network())
    model[0].bn1.momentum = exact[0].bn1.momentum = None
    program = compiled(model, traced := Traced())
    for sizes in world.splits[:2]:
        world.assert_same_step(program, exact, sizes)
    assert traced.fused[:5] == ["relu", "add+relu", "relu", "nothing", "add+relu"]


@check
def compiled_by_inductor(world):
    """One rank's input needs no gradient, and then all have too few values."""
    model, exact = world.pair(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()))
    x, dy = torch.randn(2, *SHAPE)
    own = world.own(x).requires_grad_(world.rank > 0)
    with ours.patch_inductor():
        compiled(model, "inductor")(own).backward(world.own(dy))
    _, dx, *_ = step(exact, x.double(), dy.double())
    assert_close(own.grad, world.own(dx).float() if world.rank else None)
    buffers = partial(assert_close, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-5)
    buffers([*model.buffers()], [*exact.buffers()])
    compiled(model, "aot_eager")(own.detach()[: int(world.rank == 0), :, :1, :1])
    buffers([*model.buffers()][:2], [*exact.buffers()][:2])


@check
def only_one_rank_is_compiled(world):
    model, exact = fused_pair(world)
    with inductor_without_code_generation():
        program = compiled(model) if world.rank == 0 else model
        for sizes in world.splits[:2]:
            world.assert_same_step(program, exact, sizes)


@check
def checkpointed(world):
    for reentrant in False, True:
        model, exact = fused_pair(world, Checkpointed(*network()))
        model.reentrant = exact.reentrant = reentrant
        for sizes in world.splits:
            world.assert_same_step(model, exact, sizes)
    for everyone in True, False:  # a compiled checkpoint updates the buffers only once
        model, exact = world.pair(Checkpointed(*network()))
        for each in (*model.modules(), *exact.modules()):
            each.track_running_stats = False
        with inductor_without_code_generation():
            program = compiled(model) if everyone or world.rank == 0 else model
            world.assert_same_step(program, exact, world.splits[-1])


def unit():
    return nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6), nn.SiLU())


def trains_like_one_device(world, wrap, units=1):
    exact = nn.Sequential(*(layer for _ in range(units) for layer in unit())).double()
    inner = copy.deepcopy(exact).to(world.device)
    model = wrap(inner)
    optimizers = [torch.optim.SGD(twin.parameters(), lr=0.01) for twin in (model, exact)]
    for _ in range(3):  # a step's output shows what the last one did to the parameters
        x, dy = torch.randn(2, *SHAPE, dtype=torch.float64)
        y, *_ = step(model, world.own(x), world.own(dy) * world.size)  # it averages the gradients
        assert_close(y, world.own(step(exact, x, dy)[0]))
        for optimizer in optimizers:
            optimizer.step()
    assert_close([*inner.buffers()], [*exact.buffers()], check_device=False)


def data_parallel(model, **options):
    if next(model.parameters()).is_cpu:  # there it refuses any nn.SyncBatchNorm
        return ours.convert(DistributedDataParallel(model, **options), sync=True, fuse=True)
    return DistributedDataParallel(ours.convert(model, sync=True, fuse=True), **options)


@check
def distributed_data_parallel(world):
    trains_like_one_device(world, data_parallel)
    torch.compiler.reset()
    with inductor_without_code_generation() as counts:
        trains_like_one_device(world, lambda m: torch.compile(data_parallel(m), backend=backend))
    assert sum(counts) == 1


@check
def data_parallel_with_only_some_ranks_compiled(world):
    """An eager rank reduces the last layer's bucket between the gathers, a compiled one after."""

    def wrap(traced, compiles, model):
        model = data_parallel(model, bucket_cap_mb=1e-5)
        if compiles:
            model.module = compiled(model.module, traced)
        return model

    for first in False, True:
        traced, compiles = Traced(), first == (world.rank == 0)
        with (
            torch._dynamo.config.patch(optimize_ddp=False),  # one graph, with several buckets
            mock.patch.object(sync, "OWN_GROUP", f"nbnorm.{first}"),  # so it is made here too
        ):
            trains_like_one_device(world, partial(wrap, traced, compiles), units=2)
        assert traced.fused == ["silu", "silu"] * compiles


@check
def fully_sharded(world):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(world.device, (world.size,))

    def shard(model):
        fully_shard(ours.convert(model, sync=True, fuse=True), mesh=mesh)
        with pytest.raises(ValueError, match="pass the model before you wrap or shard it"):
            ours.report(model, None)
        return model

    trains_like_one_device(world, shard)


@check
def report_and_compare_on_one_rank(world):
    if world.size == 1:
        return
    stock = nn.Sequential(nn.BatchNorm2d(6), nn.ReLU())
    model, x = data_parallel(copy.deepcopy(stock).to(world.device)), world.own(torch.randn(SHAPE))
    model.module[0].process_group = dist.group.WORLD
    if world.rank == 0:
        eager, under_ours, under_inductor = (
            each["0"] for each in ours.report(model, x).sections.values()
        )
        assert (eager.fused, under_ours.fused, under_inductor.fused) == ("relu", "relu", "")
        assert under_inductor.ours
        found = ours.compare(model, x, ways=["convert"])
        assert found.best == "convert"
        assert "without the other ranks" in str(found)
    if world.rank == 0 and world.device == "cuda":  # torch's layer refuses the CPU
        torchs = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock)).cuda()
        for section in ours.report(torchs, x).sections.values():
            assert not section["0"].ours
            assert "convert(model" in section["0"].cure
    world.assert_same_step(model.module, stock.double())


def captured(world):
    """For NCCL only: by hand, and by Inductor."""
    model, exact = fused_pair(world)
    x, dy = (world.own(each).double() for each in torch.randn(2, *SHAPE))
    twin, stream = copy.deepcopy(model), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, x, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = step(model, x, dy)
    step(twin, x, dy)
    for _ in range(2):
        x.copy_(x.sin())
        graph.replay()
        assert_close(results, step(twin, x, dy), rtol=0, atol=0)
    del graph

    model, exact = world.pair(Block().double())
    torch.compiler.reset()
    program = torch.compile(model, backend=backend, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        world.assert_same_step(program, exact)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()
