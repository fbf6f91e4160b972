"""What cuDNN's convolutions and RNNs do on the host. The library is a fake, and needs no GPU."""

import copy
import gc
import pickle
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from nbnorm import BackendError, cudnn
from nbnorm.cudnn import arguments, library
from nbnorm.cudnn.conv import api as convolution
from nbnorm.cudnn.graph import autotune as tuner
from nbnorm.cudnn.graph import engines
from nbnorm.cudnn.graph.engines import FALLBACK, RECOMMENDED
from nbnorm.cudnn.rnn import api, passes
from nbnorm.cudnn.rnn.weights import Slot
from nbnorm.devices import Device
from nbnorm.kernels.tensor import context
from nbnorm.testing.arrays.transfer import channels_last

from ..support import assert_same_bits
from ..support.cudnn import Engine, FakeCudnn

X, W = np.zeros((2, 4, 5, 5), "float32"), np.zeros((6, 4, 3, 3), "float32")


@pytest.fixture
def fake(monkeypatch):
    """NumPy arrays pass for a GPU's. With the collector off, what a cycle holds stays alive."""
    binary = FakeCudnn()
    loaded, workspaces = library.Library(binary), weakref.WeakValueDictionary()
    binary.most_workspace = 0

    class CountingContext(context.NumPyContext):
        stream = SimpleNamespace(ptr=0)

        def scratch(self, nbytes):
            address = super().scratch(nbytes)
            workspaces[address] = self.temporaries[-1].native
            held = sum(each.nbytes for each in workspaces.values())
            binary.most_workspace = max(binary.most_workspace, held)
            return address

    def milliseconds(place, launch):
        launch()
        return binary.launched[-1].milliseconds

    monkeypatch.setattr(library, "_search", lambda: loaded)
    monkeypatch.setitem(context._CONTEXTS, "numpy", CountingContext)
    monkeypatch.setattr(arguments, "on_one_gpu", lambda arrays: None)
    monkeypatch.setattr(tuner, "_milliseconds", milliseconds)
    monkeypatch.setattr(tuner, "_CHOSEN", tuner._Chosen())
    loaded.handle(CountingContext(context.HOST))
    gc.disable()
    yield binary
    gc.enable()


@pytest.fixture
def lstm(fake, monkeypatch):
    """It has one parameter."""
    monkeypatch.setattr(api, "Device", lambda _: Device("cpu"))
    monkeypatch.setattr(api, "CuPyContext", context._CONTEXTS["numpy"])
    monkeypatch.setattr(api, "find_slots", lambda *_: {"w": Slot(0, (2,))})
    monkeypatch.setattr(passes, "zeroed", lambda place, array: array)
    return cudnn.RNN("lstm", 5, 5, 2, bidirectional=True, input_mode="skip", tensor_cores="never")


def chosen(fake, x=X, **options):
    cudnn.convolution_forward(x, W, **options)
    return fake.launched[-1]


def test_each_option_gets_a_choice_of_its_own(fake):
    _, racing, tensor, _, large, small, fastest = fake.lists[RECOMMENDED] = [
        Engine(1, (engines.NARROWS_INPUT,)),
        Engine(10, (engines.NONDETERMINISTIC, engines.TENSOR_CORES)),
        Engine(10, (engines.TENSOR_CORES,)),
        Engine(10, (engines.NARROWS_SUMS,)),
        Engine(10),
        Engine(9),
        Engine(10, milliseconds=0.5),
    ]
    for _ in range(2):
        assert chosen(fake) == racing
        assert chosen(fake, deterministic=True) == tensor
        assert chosen(fake, deterministic=True, autotune=True) == tensor
        assert chosen(fake, tensor_cores="never") == large
        assert chosen(fake, workspace_limit=9) == small
        assert chosen(fake, autotune=True) == fastest
        assert chosen(fake, autotune=True, workspace_limit=9) == small
        fake.lists[RECOMMENDED] = []
    for other in ({"x": channels_last(X)}, {"x": X[:1]}, {"padding": 1}):
        with pytest.raises(BackendError, match="no algorithm"):
            chosen(fake, **other)


def test_autotune_times_the_fallback_list_only_without_tensor_cores(fake):
    fake.lists = {RECOMMENDED: [Engine(1)] * 12, FALLBACK: [Engine(2, milliseconds=0.5)]}
    assert chosen(fake, tensor_cores="never") == chosen(fake, autotune=True) == Engine(1)
    assert chosen(fake, autotune=True, tensor_cores="never") == fake.lists[FALLBACK][0]


@pytest.mark.parametrize("autotune", [False, True])
def test_a_failure_in_any_call_leaves_no_descriptor(fake, autotune):
    fake.lists = {RECOMMENDED: [Engine(refuses=True)], FALLBACK: [Engine()]}
    handle, fake.calls = set(fake.alive), 0
    chosen(fake, autotune=autotune)
    for failing in range(1, fake.calls + 1):
        tuner._CHOSEN.plans.clear()
        assert set(fake.alive) == handle
        fake.calls, fake.failing = 0, failing
        with suppress(BackendError, library.CudnnError):
            chosen(fake, autotune=autotune)


def test_a_refusal_does_not_keep_the_tensors_alive(fake):
    fake.lists[RECOMMENDED] = [Engine(refuses=True), Engine()]
    y = weakref.ref(cudnn.convolution_forward(X, W))
    assert y() is None


@pytest.mark.parametrize("autotune", [False, True])
def test_the_limit_holds_for_all_workspaces_together(fake, autotune):
    fake.lists[RECOMMENDED] = [Engine(100, refuses=True), Engine(90, refuses=True), Engine(80)]
    chosen(fake, autotune=autotune, workspace_limit=100)
    assert fake.most_workspace == 100


@pytest.mark.parametrize("autotune", [False, True])
def test_a_refused_list_gives_way_to_the_next(fake, autotune):
    fake.lists = {RECOMMENDED: None, FALLBACK: [Engine(7)]}
    assert chosen(fake, autotune=autotune) == Engine(7)


@pytest.mark.parametrize("last", [None, [Engine(refuses=True)]])
def test_with_no_plan_the_error_has_the_options_and_the_reason(fake, last):
    fake.lists = {RECOMMENDED: [], FALLBACK: last}
    with pytest.raises(BackendError, match=r"no algorithm.*deterministic=True.*STATUS_3000"):
        chosen(fake, deterministic=True)


def test_the_bias_goes_on_the_stream_of_the_convolution(fake, torch, monkeypatch):
    used = []
    monkeypatch.setattr(convolution, "add_bias", lambda y, _: used.append(context.context_of(y)))
    cudnn.convolution_forward(X, W, np.zeros(6), out=torch.zeros(2, 6, 3, 3))
    assert [type(place) for place in used] == [context._CONTEXTS["numpy"]]


def test_a_failure_in_any_rnn_call_leaves_no_descriptor(fake, lstm):
    def train():
        cudnn.RNN("gru", 5, 3).forward(X[0])
        y, _, _, saved = lstm.forward(X[0], lengths=[1, 2, 3, 4, 4])
        lstm.backward(y, saved)

    before, fake.calls = set(fake.alive), 0
    train()
    for failing in range(1, fake.calls + 1):
        fake.calls, fake.failing = 0, failing
        with pytest.raises(library.CudnnError):
            train()
        assert set(fake.alive) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_an_rnn_has_its_own_descriptors(lstm, clone):
    other = clone(lstm)
    other.forward(X[0])
    assert other._network.pointer != lstm._network.pointer
    assert_same_bits(other.state_dict(), lstm.state_dict())
    assert repr(other) == (
        "nbnorm.cudnn.RNN(mode='lstm', input_size=5, hidden_size=5, num_layers=2, "
        "bidirectional=True, dtype='float32', input_mode='skip', tensor_cores='never')"
    )


def test_a_state_dict_needs_weights_of_the_right_type(lstm):
    state, lstm.weights = lstm.state_dict(), lstm.weights.astype("float16")
    with pytest.raises(TypeError, match="weights must have the RNN's dtype"):
        lstm.load_state_dict(state)
