"""One synchronised layer."""

from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbnorm.torch as ours
from nbnorm.torch import sync
from nbnorm.torch._private import group_named
from nbnorm.torch.ops import launches

from ..layers import step
from ..sync_cases import assert_make_up_the_whole, hard_cases
from .world import CLOSE, SHAPE, check, collectives


def to_torch(array, device):
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.astype("float64")).to(device, dtype)


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.detach().cpu().double().numpy().astype(name)


@check
def hard_inputs_meet_the_bar(world):
    for name, case in hard_cases().items():
        if case.options:  # fused ones are for the simulator
            continue
        for sizes in world.splits:
            state = {
                key: to_torch(array, world.device)
                for key in ("weight", "bias", "running_mean", "running_var")
                if (array := getattr(case, key)) is not None
            }
            layer = ours.SyncBatchNorm(
                case.x.shape[1],
                affine="weight" in state,
                track_running_stats="running_mean" in state,
                device=world.device,
                dtype=next(iter(state.values())).dtype,
            )
            layer.load_state_dict(layer.state_dict() | state)
            x, dy = (world.own(to_torch(array, "cpu"), sizes) for array in (case.x, case.dy))
            y, dx, *_ = step(layer, x, dy)
            results = {"y": y, "dx": dx, **dict(layer.named_buffers())}
            results |= {f"d{key}": parameter.grad for key, parameter in layer.named_parameters()}
            ranks = world.everyones({key: to_numpy(value) for key, value in results.items()})
            try:
                assert_make_up_the_whole(case, ranks)
            except AssertionError as error:
                error.add_note(f"{name}, split {sizes}")
                raise
            if name == "constant":
                assert (y == layer.bias[:, None, None]).all()


@check
def one_value_or_none_on_a_rank(world):
    x, dy = torch.tensor([[1.0], [2], [3], [4]]), torch.tensor([[1.0], [0], [0], [0]])
    y = torch.tensor([[-1.341635], [-0.447212], [0.447212], [1.341635]])
    dx = torch.tensor([[0.268330], [-0.357768], [-0.089443], [0.178882]])
    for sizes in {1: [(4,)], 2: [(1, 3), (0, 4)], 3: [(1, 3, 0), (0, 4, 0)]}[world.size]:
        layer = ours.SyncBatchNorm(1, device=world.device)
        got = step(layer, world.own(x, sizes), world.own(dy, sizes))
        assert_close(got[:2], [world.own(y, sizes), world.own(dx, sizes)], rtol=0, atol=2e-6)
        assert layer.running_var.item() == pytest.approx(1.066667)


@check
def all_ranks_empty(world):
    layer, exact = world.pair()
    x = torch.empty((4, 6, 0, 3) if world.rank else (0, 6, 5, 3))
    got = step(layer, x.to(world.device), x.to(world.device))
    assert_close(got, step(exact, x.double(), x.double()), **CLOSE)


@check
def options_over_several_steps(world):
    for options in [{"momentum": None}, {"affine": False}, {"track_running_stats": False}]:
        models = world.pair(eps=0.5, **options)
        for sizes in [*world.splits, None]:
            y, _ = world.assert_same_step(*models, sizes)
            assert y.grad_fn.name() == "NbnormBatchNormBackward"
    layer, exact = world.pair()
    layer.track_running_stats = exact.track_running_stats = False
    world.assert_same_step(layer, exact)


@check
def one_collective_each_way_and_none_in_inference(world):
    layer, _ = world.pair(momentum=None)
    for sizes in world.splits:
        x = world.own(torch.randn(SHAPE), sizes).requires_grad_(world.rank == 0)
        with collectives() as forward:
            y = layer(x)
        with collectives() as backward:
            y.sum().backward()
        assert (len(forward), len(backward)) == (1, 1), (forward, backward)
    with collectives() as inference:
        layer.eval()(x).sum().backward()
    assert not inference


@check
def ranks_may_differ_in_layout_and_class(world):
    class Tagged(torch.Tensor):
        pass

    def channels_last(x):
        return x.contiguous(memory_format=torch.channels_last)

    for odd in [
        lambda x: x.repeat_interleave(2, 3)[..., ::2],
        lambda x: x.as_subclass(Tagged),
        lambda x: torch._neg_view(-x),
        channels_last,
    ]:
        y, dx = world.assert_same_step(
            *world.pair(), prepare=odd if world.rank == 0 else torch.clone
        )
    if world.rank == 0:
        assert y.stride() == dx.stride() == channels_last(y).stride()


@check
def a_tensor_subclass_keeps_its_class_and_metadata(world):
    monai = pytest.importorskip("monai.data")
    model, exact = world.pair(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(inplace=True)))
    y, _ = world.assert_same_step(
        model, exact, prepare=lambda x: monai.MetaTensor(x, meta={"patient": world.rank})
    )
    assert type(y) is monai.MetaTensor
    assert y.meta["patient"] == world.rank


@check
def channels_last_is_not_copied(world):
    layer, _ = world.pair()
    x = world.own(torch.randn(SHAPE)).contiguous(memory_format=torch.channels_last)
    with mock.patch("nbnorm.kernels.tensor.context.ExecutionContext.copy") as place_copy:
        y, dx, *_ = step(layer, x, x.cos())
    assert not place_copy.called
    assert y.stride() == dx.stride() == x.stride()


@check
def autocast_and_whole_model_half(world):
    for dtype, tolerance in [(torch.float16, 2e-3), (torch.bfloat16, 1.6e-2)]:
        layer, exact = world.pair()
        x, dy = torch.randn(2, *SHAPE).to(dtype)
        for parameters in (torch.float32, dtype):
            exact.load_state_dict(layer.to(parameters).state_dict())
            with torch.autocast(world.device, dtype, enabled=parameters != dtype):
                y, dx, dweight, *_ = step(layer, world.own(x), world.own(dy))
            assert (y.dtype, dx.dtype, dweight.dtype) == (dtype, dtype, parameters)
            expected = [world.own(want) for want in step(exact, x.double(), dy.double())[:2]]
            assert_close([y, dx], expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@check
def checkpointing(world):
    layer, _ = world.pair()
    for sizes in world.splits:
        x, dy = world.own(torch.randn(SHAPE), sizes), world.own(torch.randn(SHAPE), sizes)
        expected = step(layer, x, dy)[1]
        for reentrant in (False, True):
            source = x.clone().requires_grad_()
            checkpoint(layer, source, use_reentrant=reentrant).backward(dy)
            assert torch.equal(source.grad, expected)


@check
def a_subclass(world):
    class Custom(nn.BatchNorm2d):
        pass

    world.assert_same_step(*world.pair(Custom(6)))


@check
def a_compiled_step_does_not_trace_our_backward(world):
    model, _ = world.pair(nn.Sequential(nn.BatchNorm2d(6)))
    backward, traced = launches.run_backward, []

    def watched(*arguments):
        traced.append(torch.compiler.is_compiling())
        return backward(*arguments)

    with mock.patch.object(launches, "run_backward", watched):
        compiled = torch.compile(lambda x: model(x).sum().backward(), backend="eager")
        compiled(world.own(torch.randn(SHAPE)))
    assert traced == [False]


@check
def process_groups(world):
    members = [[0], list(range(1, world.size))][: world.size]
    own = min(world.rank, 1)
    group = [dist.new_group(ranks) for ranks in members][own]
    layer = ours.convert(nn.BatchNorm2d(6), sync=True, process_group=group).to(world.device)
    x, dy = torch.randn(2, world.size, *SHAPE)
    got = step(layer, x[world.rank].to(world.device), dy[world.rank].to(world.device))
    joined = (tensor[members[own]].flatten(0, 1).double() for tensor in (x, dy))
    y, dx, *rest = step(nn.BatchNorm2d(6).double(), *joined)
    index = members[own].index(world.rank)
    assert_close(got[:2], [y.split(SHAPE[0])[index], dx.split(SHAPE[0])[index]], **CLOSE)
    assert_close(got[4:], rest[2:], **CLOSE)
    if own == 0:  # alone, it needs nobody for an empty batch either
        assert layer(got[0][:0]).shape == (0, *SHAPE[1:])


@check
def our_group_is_like_the_world(world):
    def traits(group):
        timeout = group._get_backend(torch.device(world.device)).options._timeout
        return dist.get_process_group_ranks(group), dist.get_backend_config(group), timeout

    layer, exact = world.pair()
    world.assert_same_step(layer, exact)
    assert layer.process_group is None
    assert traits(group_named(sync.OWN_GROUP)) == traits(dist.group.WORLD)


@check
def errors_come_before_any_collective(world):
    layer, _ = world.pair()
    x = world.own(torch.randn(SHAPE))
    with collectives() as names:
        with pytest.raises(ValueError, match="weight must have one value for each of x's 5"):
            layer(x[:, :5])
        with pytest.raises(TypeError, match="got int64"):
            layer(x.long())
    with pytest.raises(TypeError, match="input must be a strided tensor with memory of its own"):
        layer(x.to_sparse())
    assert not names
    assert layer.num_batches_tracked == 0


@check
def a_second_derivative_is_refused(world):
    x = world.own(torch.randn(SHAPE)).requires_grad_()
    (dx,) = torch.autograd.grad(world.pair()[0](x), x, torch.randn_like(x), create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dx.square().sum() + x.sum()).backward()


def the_host_never_waits(world):
    """For NCCL only: gloo passes CUDA tensors through the host."""
    layer, _ = world.pair(momentum=None)
    x, dy = torch.randn(2, *SHAPE, device="cuda")
    for size in (SHAPE[0], 0):
        expected = step(layer, x[:size], dy[:size])[:4]  # it loads the kernels
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = step(layer, x[:size], dy[:size])[:4]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert got[0].grad_fn.name() == "NbnormBatchNormBackward"
        assert_close(got, expected, rtol=0, atol=0)
