"""Honest norms pass, each under the tolerance that fits it."""

import pytest

from nbnorm.darknet import BatchNormLayer
from nbnorm.testing import ParityError, Problem, fuzz, fuzz_module, replay

from ..support import long_run, peers
from ..support.loops import LOOPS

BOTH_LAYOUTS = ("channels_first", "channels_last")
LONG = long_run()
every_seed = pytest.mark.parametrize("seed", range(20 if LONG else 1))


@pytest.fixture
def pytorch(torch):
    def normalize(x, weight, bias, mean=None, var=None, **options):
        arrays = [a if a is None else torch.as_tensor(a) for a in (x, mean, var, weight, bias)]
        return torch.nn.functional.batch_norm(*arrays, **options)

    def backward(dy, x, weight, eps):
        leaves = [torch.tensor(a, requires_grad=True) for a in (x, weight, weight)]
        y = normalize(*leaves, training=True, eps=eps)
        return torch.autograd.grad(y, leaves, torch.as_tensor(dy))

    def update(x, mean, var, momentum):
        normalize(x, None, None, mean, var, training=True, momentum=momentum)
        return mean, var

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # its longest sums, and so its worst errors
    yield {
        "forward": lambda x, weight, bias, eps: normalize(x, weight, bias, training=True, eps=eps),
        "backward": backward,
        "inference": lambda *arguments: normalize(*arguments[:-1], eps=arguments[-1]),
        "update": update,
    }
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", range(20 if LONG else 2))
def test_pytorch(pytorch, seed):
    assert fuzz(**pytorch, layouts=BOTH_LAYOUTS, seed=seed).examples == 200


@every_seed
def test_pytorchs_group_norm(torch, seed):
    options = {"layouts": BOTH_LAYOUTS, "tolerance": "one_pass", "examples": 200 if LONG else 50}
    assert fuzz_module(torch.nn.GroupNorm, norm="group", seed=seed, **options).findings == []


@pytest.mark.gpu
@every_seed
@pytest.mark.parametrize("cudnn", [False, True], ids=["native", "cudnn"])
def test_pytorch_on_the_gpu(torch, cudnn, seed):
    options = {"layouts": BOTH_LAYOUTS, "tolerance": "one_pass" if cudnn else None, "seed": seed}
    with torch.backends.cudnn.flags(enabled=cudnn):
        assert fuzz_module(torch.nn.BatchNorm2d, device="cuda", **options).examples == 200


@every_seed
def test_onnx_runtime(seed):
    assert fuzz(**peers.onnx_runtime(), seed=seed).examples == 200


@every_seed
def test_flax(seed):
    shapes = None if LONG else [(6, 5), (32, 8, 14, 14)]  # it compiles for each
    assert fuzz(**peers.flax(), tolerance="one_pass", shapes=shapes, seed=seed).examples == 200


def test_flax_where_it_clamps_its_variance():
    problem = Problem((3, 447), scale=0.001, offset=1000.0)
    assert replay(problem, **peers.flax(), tolerance="one_pass").tried["backward"] == 1


@every_seed
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a difference of squares may be negative
@pytest.mark.parametrize("name", LOOPS)
def test_a_plain_loop(name, seed):
    (functions, tolerance), examples = LOOPS[name], 200 if LONG else 75
    seed = [*LOOPS].index(name) + 100 * seed
    assert fuzz(**functions, tolerance=tolerance, examples=examples, seed=seed).examples == examples


def test_a_plain_loop_that_starts_at_an_outlier():
    """Each later square is under half a last place of the sum, so the loop drops it."""
    problem = Problem((509, 63, 11), outlier="first", seed=33, pattern="relu", weight_scale=30.0)
    assert replay(problem, **LOOPS["scaled"][0]).tried["forward"] == 1


@every_seed
def test_darknets_layer(seed):
    def layer(x, weight, bias):
        made = BatchNormLayer(len(weight))
        made.scales[:], made.biases[:] = weight, bias
        return made, made.forward(x)

    def backward(dy, x, weight, _):
        made, _ = layer(x, weight, weight)
        return made.backward(dy), made.scale_updates, made.bias_updates

    def update(x, mean, var, _):
        made = BatchNormLayer(len(mean))
        made.rolling_mean[:], made.rolling_variance[:] = mean, var
        made.forward(x)
        return made.rolling_mean, made.rolling_variance

    functions = {"forward": lambda *a: layer(*a[:3])[1], "backward": backward, "update": update}
    darknets = {"ddof": 1, "eps": 1e-5, "momentum": 0.01, "ranks": (2, 4), "seed": seed}
    assert fuzz(**functions, **darknets, backward_ddof=0).examples == 200
    with pytest.raises(ParityError, match="backward_ddof=0"):
        fuzz(**functions, **darknets)
