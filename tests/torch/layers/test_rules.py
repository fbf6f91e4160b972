"""The layers keep torch's rules for versions, storage and inference tensors, repeated or not."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

import nbnorm
from nbnorm.kernels.cpu.passes import CpuPasses

from ...support.allocations import Attempt, assert_survives
from ...support.blocks import Block
from ...support.layers import SHAPE, assert_same_step, ours, pair, step

torch = pytest.importorskip("torch")


def test_versions_move_as_torchs_do(repeating):
    def versions(layer):
        for training in (True, True, True, False, False):
            layer.train(training)(torch.randn(SHAPE, device=repeating))
            yield [tensor._version for tensor in layer.state_dict(keep_vars=True).values()]

    layers = (kind(6, device=repeating) for kind in (ours.BatchNorm2d, torch.nn.BatchNorm2d))
    got, expected = (list(versions(layer)) for layer in layers)
    assert got == expected


@pytest.mark.parametrize("calls", [0, 2])
@pytest.mark.parametrize("left", [0, 4])
@pytest.mark.parametrize("name", ["input", "weight", "running_var", "num_batches_tracked"])
def test_freed_storage_is_refused(repeating, name, left, calls):
    layer, x = ours.BatchNorm2d(6).to(repeating), torch.randn(2, *SHAPE, device=repeating)[1]
    for _ in range(calls):
        layer(x)
    getattr(layer, name, x).untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=f"{name} has {left} bytes of storage"):
        layer(x)


@pytest.mark.parametrize("left", [0, 4])
@pytest.mark.parametrize("name", ["x", "dy"])
def test_storage_freed_before_the_backward_is_refused(repeating, name, left):
    layer = ours.BatchNorm2d(6).to(repeating)
    x, dy = (torch.randn(SHAPE, device=repeating) for _ in range(2))
    layer(x).backward(dy)
    y = layer(x)
    {"x": x, "dy": dy}[name].untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=f"{name} must have .* was it freed or offloaded"):
        y.backward(dy)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["input", "weight", "running_mean", "num_batches_tracked"])
def test_inference_tensors_outside_inference_mode(repeating, name, training, grad):
    def outcome(kind):
        layer, x = kind(6).to(repeating).train(training), torch.ones(SHAPE, device=repeating)
        with torch.inference_mode():
            if name == "input":
                x = x.clone()
            else:
                made = getattr(layer, name).clone()
                setattr(layer, name, torch.nn.Parameter(made) if name == "weight" else made)
            layer(x), layer(x)
        try:
            with torch.set_grad_enabled(grad):
                return layer(x).shape
        except RuntimeError as error:
            return str(error)

    assert outcome(ours.BatchNorm2d) == outcome(torch.nn.BatchNorm2d)


@pytest.mark.parametrize("small_first", [False, True])
def test_a_launch_that_does_not_fit_leaves_the_cooperative_repeat_alone(card, small_first):
    layer, x = ours.BatchNorm2d(6), torch.randn(SHAPE)
    for small in (small_first, not small_first):
        card.is_small = small
        layer(x)
    for small, repeats in ((False, 1), (True, 1), (False, 2)):
        card.is_small = small
        layer(x)
        assert card.repeats == repeats
    assert layer.num_batches_tracked == 5
    assert layer.num_batches_tracked._version == torch.nn.BatchNorm2d(6).weight._version + 5


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("training", [True, False])
def test_a_replay_follows_new_tensors(card, training, momentum):
    kinds = ours.BatchNorm2d, torch.nn.BatchNorm2d
    for _ in range(3):
        x, dy = torch.randn(2, *SHAPE)
        layers = [kind(6, momentum=momentum).train(training) for kind in kinds]
        torch.testing.assert_close(*(step(layer, x, dy) for layer in layers))
    assert card.repeats == 4


def test_layers_that_lack_different_tensors_keep_their_own_plans(card):
    for _, affine, tracked in product(range(2), [True, False], [True, False]):
        assert_same_step(*pair(affine=affine, track_running_stats=tracked), torch.randn(SHAPE))
    assert card.repeats == 2 * 4 + 2  # the backward does not depend on the running statistics


def test_a_weight_is_not_taken_for_a_bias(card):
    x, parameter = torch.randn(SHAPE), torch.randn(6)
    for name in 2 * ["weight", "bias"]:
        arguments = {"training": True, name: parameter}
        expected = torch.nn.functional.batch_norm(x, None, None, **arguments)
        torch.testing.assert_close(ours.batch_norm(x, None, None, **arguments), expected)
    assert card.repeats == 2


def test_a_replay_keeps_a_residuals_mask(card):
    model, exact = ours.convert(Block(), fuse=True), Block().double()
    exact.load_state_dict(model.state_dict())
    for _ in range(2):
        repeats = card.repeats
        y, *_ = assert_same_step(model, exact, torch.randn(SHAPE))
    assert y.grad_fn.info.settings.had_residual
    assert card.repeats - repeats == 2 * len(ours.fusions(model))


def test_another_alignment_has_a_plan_of_its_own(card):
    layer, storage = ours.BatchNorm2d(6), torch.randn(400)
    for start, repeats in (0, 0), (1, 0), (4, 1), (5, 2):
        layer(storage[start : start + 360].view(SHAPE))
        assert card.repeats == repeats


def test_a_repeated_call_still_refuses_what_is_no_tensor(card):
    x, weight = torch.randn(SHAPE), torch.randn(6)
    ours.batch_norm(x, None, None, weight, training=True)
    for given in (x.numpy(), weight), (x, weight.numpy()), (x, weight.data_ptr()):
        errors = set()
        for function in ours.batch_norm, torch.nn.functional.batch_norm:
            with pytest.raises(TypeError) as error:
                function(given[0], None, None, given[1], training=True)
            errors.add(str(error.value))
        assert len(errors) == 1
    assert not card.repeats


def test_a_counter_from_another_library_has_no_replay(card):
    layer, counter = ours.BatchNorm2d(6), torch.tensor(0).numpy()
    del layer.num_batches_tracked
    for layer.num_batches_tracked in counter, counter, None:
        layer(torch.randn(SHAPE))
    assert (counter, card.repeats) == (2, 0)


def test_a_new_shape_compiles_no_replay(card):
    from nbnorm.torch.ops import replay

    layer, compiled = ours.BatchNorm2d(6), set()
    for batch in range(2, 6):
        step(layer, *torch.randn(2, batch, 6, 5, 3))
        compiled.add(replay._binder.cache_info().misses)
    assert len(compiled) == 1


def test_plans_stay_with_their_thread_and_off_the_layer(card):
    layer, x = ours.BatchNorm2d(6), torch.randn(SHAPE)
    layer(x)
    with ThreadPoolExecutor(1) as pool:
        for repeats in range(2):
            pool.submit(layer, x).result()
            assert card.repeats == repeats
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert vars(twin).keys() == vars(torch.nn.BatchNorm2d(6)).keys()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_failed_allocation_in_a_replay_writes_nothing(card, momentum):
    x = torch.randn(SHAPE)

    def prepare():
        layer = ours.BatchNorm2d(6, momentum=momentum)
        return Attempt(lambda: [layer(x).detach()], layer.buffers)

    assert_survives("cpu", prepare)
    assert card.repeats


def test_a_view_of_a_tensor_with_no_memory_is_refused():
    from torch._subclasses.fake_tensor import FakeTensorMode

    x = torch.randn(8, 4)
    with pytest.raises(ValueError, match="bytes of storage, got 0"):
        torch.func.functionalize(lambda x: nbnorm.batch_norm(x[1:])[0])(x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="FakeTensor"):
        nbnorm.batch_norm(x)


def test_a_write_that_ends_in_ctrl_c_bumps_the_version(no_plans, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(CpuPasses, "load", lambda *_: interrupted)
    x = torch.zeros(4, 3)
    with pytest.raises(KeyboardInterrupt):
        nbnorm.kernels.add_bias(x, torch.ones(3))
    assert x._version == 1
