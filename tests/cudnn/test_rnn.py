"""cuDNN's RNNs against float64."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbnorm import BackendError, cudnn
from nbnorm.testing.arrays.transfer import to_device, to_host
from nbnorm.testing.oracle.tolerances import TOLERANCE

from ..support import assert_same_bits, normal, unaligned
from ..support.cudnn import assert_close, few_examples, sliced
from ..support.rnn_reference import GATES, Recurrence, recurrences

pytestmark = pytest.mark.cudnn

DTYPES = ["float16", "float32", "float64"]
STEPS_OF_ROUNDING = 5  # each time step rounds the state again
LSTM = Recurrence("lstm", 7, 8, layers=2, directions=2, steps=5, lengths=(2, 5, 3))


def built(problem, parameters, dtype, tensor_cores="never"):
    rnn = cudnn.RNN(
        *(problem.mode, problem.inputs, problem.hidden, problem.layers),
        bidirectional=problem.directions == 2,
        dtype=dtype,
        input_mode="skip" if problem.skip else "linear",
        tensor_cores=tensor_cores,
    )
    rnn.load_state_dict(parameters)
    return rnn


def forward(rnn, problem, arrays, training=True):
    states = arrays.get("hx"), arrays.get("cx")
    y, hy, cy, saved = rnn.forward(arrays["x"], *states, lengths=problem.lengths, training=training)
    return fetched(y=y, hy=hy, cy=cy), saved


def backward(rnn, saved, arrays, **options):
    grads = rnn.backward(arrays["dy"], saved, arrays.get("dhy"), arrays.get("dcy"), **options)
    parameters = {} if grads.dweights is None else rnn.split(grads.dweights)
    return fetched(dx=grads.dx, dhx=grads.dhx, dcx=grads.dcx, **parameters)


def fetched(**results):
    return {name: to_host(array) for name, array in results.items() if array is not None}


def allowance(exact, tolerance):
    """The inputs are about 1, and so are the terms of a result that comes out small."""
    return {name: tolerance * max(np.abs(value).max(), 1) for name, value in exact.items()}


def check(problem, dtype, tensor_cores="never", view=np.asarray):
    tf32 = (dtype, tensor_cores) == ("float32", "auto")  # which has float16's 10 bits
    tolerance = STEPS_OF_ROUNDING * TOLERANCE["float16" if tf32 else dtype]
    parameters, arrays, exact = problem.draw(dtype, clearance=tolerance / 2)
    rnn = built(problem, parameters, dtype, tensor_cores)
    arrays = {name: to_device(view(array)) for name, array in arrays.items()}
    results, saved = forward(rnn, problem, arrays)
    results |= backward(rnn, saved, arrays)
    inferred, nothing = forward(rnn, problem, arrays, training=False)
    for name, value in inferred.items():
        results[f"inferred {name}"], exact[f"inferred {name}"] = value, exact[name]
    assert_close(results, exact, allowance(exact, tolerance), (problem, dtype, tensor_cores))
    assert {result.dtype.name for result in results.values()} == {dtype}
    assert nothing is None
    return results


@pytest.mark.parametrize("input_mode", ["linear", "skip"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", GATES)
@few_examples(4)
@given(st.data())
def test_parity(mode, dtype, input_mode, data):
    problem = data.draw(recurrences(mode, input_mode == "skip"))
    check(problem, dtype, "never" if dtype == "float32" else "auto")


@pytest.mark.parametrize("tensor_cores", ["auto", "never"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_a_width_that_suits_tensor_cores(mode, dtype, tensor_cores):
    check(Recurrence(mode, 256, 128, layers=2, steps=5, batch=32), dtype, tensor_cores)


@pytest.mark.parametrize("lengths", [(2, 5, 3), (1, 3, 2), (3, 3, 3)], ids=str)
def test_past_its_length_a_sequence_has_zeros(lengths):
    results = check(replace(LSTM, lengths=lengths), "float64")
    padding = np.arange(LSTM.steps)[:, None] >= lengths
    assert not results["y"][padding].any()
    assert not results["dx"][padding].any()


def test_what_lies_past_a_length_is_not_read():
    parameters, arrays, exact = LSTM.draw("float64")
    padding = np.arange(LSTM.steps)[:, None] >= LSTM.lengths
    arrays["x"][padding] = arrays["dy"][padding] = np.nan
    rnn = built(LSTM, parameters, "float64")
    arrays = {name: to_device(array) for name, array in arrays.items()}
    results, saved = forward(rnn, LSTM, arrays)
    results |= backward(rnn, saved, arrays)
    tolerance = STEPS_OF_ROUNDING * TOLERANCE["float64"]
    assert_close(results, exact, allowance(exact, tolerance), LSTM)


@pytest.mark.parametrize("view", [sliced, unaligned])
def test_awkward_inputs(view):
    check(LSTM, "float32", view=view)


@pytest.mark.parametrize("lengths", [None, LSTM.lengths], ids=str)
@pytest.mark.parametrize("mode", GATES)
def test_the_backward_can_be_repeated(mode, lengths):
    problem = replace(LSTM, mode=mode, lengths=lengths)
    parameters, arrays, _ = problem.draw("float32")
    rnn = built(problem, parameters, "float32")
    arrays = {name: to_device(array) for name, array in arrays.items()}
    _, saved = forward(rnn, problem, arrays)
    first = backward(rnn, saved, arrays)
    of_data = {name: value for name, value in first.items() if name not in parameters}
    assert_same_bits(of_data, backward(rnn, saved, arrays, weights=False))
    assert_same_bits(first, backward(rnn, saved, arrays))


@pytest.mark.parametrize(("mode", "kind"), [("lstm", "LSTM"), ("gru", "GRU"), ("tanh", "RNN")])
def test_weights_go_to_torch_and_come_from_it(torch, mode, kind):
    ours, other = (cudnn.RNN(mode, 3, 4, 2, bidirectional=True, dtype="float64") for _ in range(2))
    module = getattr(torch.nn, kind)(3, 4, 2, bidirectional=True).double()
    x = normal((5, 2, 3), "float64")
    module.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    other.load_state_dict(module.state_dict())
    assert_same_bits(ours.state_dict(), other.state_dict())
    exact = module(torch.tensor(x))[0].detach().numpy()
    y = to_host(other.forward(to_device(x))[0])
    assert_close({"y": y}, {"y": exact}, {"y": TOLERANCE["float64"]}, mode)


def test_torch_tensors_give_torch_tensors(torch):
    parameters, arrays, exact = LSTM.draw("float64")
    rnn = built(LSTM, parameters, "float64")
    with torch.cuda.stream(torch.cuda.Stream()):
        x, hx, cx, dy, dhy, dcy = (
            torch.from_numpy(arrays[name]).cuda() for name in ("x", "hx", "cx", "dy", "dhy", "dcy")
        )
        y, hy, cy, saved = rnn.forward(x, hx, cx, lengths=torch.tensor(LSTM.lengths))
        grads = rnn.backward(dy, saved, dhy, dcy)
        results = {"y": y, "hy": hy, "cy": cy, "dx": grads.dx, "dhx": grads.dhx, "dcx": grads.dcx}
        results |= rnn.split(grads.dweights)
        results = {name: result.cpu().numpy() for name, result in results.items()}
    tolerance = STEPS_OF_ROUNDING * TOLERANCE["float64"]
    assert_close(results, exact, allowance(exact, tolerance), LSTM)


def test_a_bad_call_changes_nothing():
    rnn, other = (cudnn.RNN("gru", 3, 4, seed=1) for _ in range(2))
    x = to_device(normal((5, 2, 3)))
    y, _, _, saved = rnn.forward(x)
    with pytest.raises(BackendError, match="x is on the host"):
        rnn.forward(to_host(x))
    with pytest.raises(TypeError, match="on the host, got a GPU array"):
        rnn.forward(x, lengths=to_device(np.array([5, 5])))
    with pytest.raises(TypeError, match="got None, as with training=False"):
        rnn.backward(y, None)
    with pytest.raises(ValueError, match="another RNN's"):
        other.backward(y, saved)
    with pytest.raises(ValueError, match="dy must have y's shape"):
        rnn.backward(x, saved)
    ones = {key: np.ones_like(value) for key, value in rnn.state_dict().items()}
    with pytest.raises(ValueError, match="bias_hh_l0'] must have shape"):
        rnn.load_state_dict(ones | {"bias_hh_l0": np.ones(1)})
    assert_same_bits(rnn.state_dict(), other.state_dict())
    rnn.weights = rnn.weights[1:]
    with pytest.raises(ValueError, match="weights must have shape"):
        rnn.forward(x)


def test_on_a_stream_of_its_own_memory_is_flat(cupy):
    rnn, pool, sizes = cudnn.RNN("lstm", 8, 8, 2), cupy.cuda.MemoryPool(), []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        check(LSTM, "float32")
        x = to_device(normal((5, 3, 8)))
        with cupy.cuda.using_allocator(pool.malloc):
            for _ in range(100):
                rnn.backward(x, rnn.forward(x, lengths=(5, 1, 2))[3])
                sizes.append((pool.used_bytes(), pool.total_bytes()))
        stream.synchronize()
    assert set(sizes[5:]) == {(0, sizes[5][1])}
