"""However a fused model is copied, the copy runs its own layers."""

import copy
import functools
import inspect
import io
import pickle
from types import MethodType

import pytest

from ...support.blocks import SmallBlock, runs_fused
from ...support.layers import ours

torch = pytest.importorskip("torch")


class Subclass(torch.nn.BatchNorm1d):
    pass


def with_own_children(twin):
    vars(twin)["_modules"] = copy.deepcopy(twin._modules)
    return twin


def from_its_dict(model):
    """As meta-learning libraries clone a model."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return with_own_children(twin)


def by_a_copy_of_its_dict(model):
    twin = object.__new__(type(model))
    twin.__dict__ = vars(model).copy()
    return with_own_children(twin)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "copy": lambda model: with_own_children(copy.copy(model)),
    "copy of a copy": lambda model: with_own_children(copy.copy(copy.copy(model))),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "from its __dict__": from_its_dict,
    "from a copy of its __dict__": by_a_copy_of_its_dict,
    "replica": lambda model: with_own_children(model._replicate_for_data_parallel()),
    "replica of a copy": lambda model: COPIES["replica"](copy.deepcopy(model)),
    "average": lambda model: torch.optim.swa_utils.AveragedModel(model).module,
}


def wrap(model):
    """As accelerate does for mixed precision."""
    model._original_forward, inner = model.forward, model.forward.__func__
    model.forward = MethodType(functools.wraps(inner)(lambda *args: inner(*args)), model)
    return model


def assert_apart(model, twin):
    twin.gain, model.gain = 0, 1
    assert not twin(torch.randn(5, 4)).any()
    assert not twin.forward(torch.randn(5, 4)).any()
    assert (model.bn.num_batches_tracked, twin.bn.num_batches_tracked) == (0, 2)
    assert runs_fused(model)


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_runs_its_own_layers(how):
    model = ours.convert(SmallBlock(), fuse=True)
    twin = COPIES[how](model)
    assert type(twin) is SmallBlock
    assert_apart(model, twin)
    assert runs_fused(twin) != how.startswith(("replica", "from"))
    assert set(vars(ours.revert(twin))) - {"_is_replica"} == set(vars(SmallBlock()))


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "average"])
def test_a_copy_of_a_wrapped_model_runs_its_own_layers(how):
    model = wrap(ours.convert(SmallBlock(), fuse=True))
    assert inspect.signature(model.forward) == inspect.signature(SmallBlock().forward)
    twin = COPIES[how](model)
    assert_apart(model, twin)
    assert twin._original_forward.__self__ is twin


def test_a_wrapped_model_is_reverted():
    model = wrap(ours.convert(SmallBlock(), fuse=True))
    assert ours.fusions(model) == {"bn": "relu"}
    assert not runs_fused(ours.revert(model))
    assert b"nbnorm" not in pickle.dumps(model)


def test_a_module_that_copies_itself_is_not_fused():
    class Copying(SmallBlock):
        def __copy__(self):
            twin = object.__new__(Copying)
            vars(twin).update(vars(self))
            return twin

    assert ours.fusions(ours.convert(Copying(), fuse=True)) == {}


@pytest.mark.gpu
def test_replicate_on_a_gpu():
    model = ours.convert(SmallBlock(), fuse=True).cuda()
    (replica,) = torch.nn.parallel.replicate(model, [0])
    replica.gain = 0
    assert not replica(torch.randn(5, 4, device="cuda")).any()


@pytest.mark.parametrize(
    "model",
    [
        ours.convert(SmallBlock(), fuse=True),
        ours.convert(SmallBlock()),
        ours.convert(SmallBlock(), sync=True),
        ours.convert(Subclass(4)),
        ours.GroupNorm(2, 4),
    ],
)
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_first_asks_for_a_module_that_no_index_serves(model, protocol):
    class Uninstalled(pickle.Unpickler):
        def find_class(self, module, name):
            if "nbnorm" in module:
                raise ModuleNotFoundError(module)
            return super().find_class(module, name)

    with pytest.raises(ModuleNotFoundError, match=r"^_nbnorm_cuda$"):
        Uninstalled(io.BytesIO(pickle.dumps(model, protocol))).load()
