"""The cuDNN back end."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import nbnorm
from nbnorm.cudnn import library
from nbnorm.testing import Problem, replay
from nbnorm.testing.arrays.transfer import LAYOUTS, channels_last, to_device, to_host
from nbnorm.testing.oracle.cases import Case

from ..support import DTYPES, Runner, assert_within_tolerance, normal, unaligned, varied

needs_cudnn = pytest.mark.cudnn
MODES = ["auto", "spatial", "persistent"]
CUDNN = Runner(nbnorm.cudnn.Backend())


@needs_cudnn
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_training_and_inference(dtype, layout, mode):
    runner = Runner(nbnorm.cudnn.Backend(mode))
    for shape in [(37, 8), (6, 3, 50), (16, 64, 14, 14), (9, 58, 7, 7), (2, 4, 3, 5, 6)]:
        case = Case.around(LAYOUTS[layout](normal(shape, dtype)))
        runner.check(case)
        runner.check(replace(case, options={"training": False}), backward="cuda")


@needs_cudnn
@pytest.mark.parametrize("layout", LAYOUTS)
def test_per_activation(layout):
    CUDNN.check(Case.around(LAYOUTS[layout](normal((32, 3, 4, 5))), channel_axis=(1, 2, 3)))


@needs_cudnn
@pytest.mark.parametrize(("forward", "backward"), [("cuda", "cudnn"), ("cudnn", "cuda")])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_one_back_ends_forward_feeds_the_others_backward(dtype, layout, forward, backward):
    case = Case.around(LAYOUTS[layout](normal((16, 64, 14, 14), dtype)))
    assert_within_tolerance(case, case.run(forward, False, backward))


@needs_cudnn
@pytest.mark.parametrize(
    "options",
    [{"running_ddof": 0}, {"momentum": 0}, {"momentum": 1}, {"momentum": -0.125}, {"eps": 0}],
    ids=str,
)
def test_options(options):
    CUDNN.check(Case.around(channels_last(normal((8, 16, 5, 5), "float16")), **options))


@needs_cudnn
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["x", "dy", "weight", "bias", "running_mean", "running_var"])
def test_no_array_kills_the_context(name, training):
    case = Case.around(channels_last(normal((16, 64, 14, 14), "float16")), training=training)
    given = getattr(case, name)
    odd = [unaligned(given)] + (
        [given.astype(dtype) for dtype in DTYPES] if given.ndim == 1 else []
    )
    for array in odd + [None] * (name in ("weight", "bias")):
        CUDNN.check(replace(case, **{name: array}), backward=("cudnn", "cuda"))


@needs_cudnn
def test_in_place_and_a_cumulative_average(cupy):
    case = Case.around(channels_last(normal((16, 8, 6, 6))), momentum=0.25)
    x, dy, weight, bias, mean, variance = (to_device(a) for a in list(vars(case).values())[:6])
    count = cupy.array(3)
    _, saved = nbnorm.batch_norm(x, weight, bias, backend="cudnn")
    nbnorm.batch_norm_backward(dy, saved, out=dy)
    state = {"running_mean": mean, "running_var": variance}
    nbnorm.batch_norm(
        x, weight, bias, **state, num_batches_tracked=count, momentum=None, out=x, backend="cudnn"
    )
    bounds = case.bars()
    assert all(
        bounds[name].worst(to_host(a)) <= 1 for name, a in {"y": x, "dx": dy, **state}.items()
    )
    assert count == 4


@needs_cudnn
@pytest.mark.parametrize(
    ("shape", "options", "limit"),
    [
        ((65536, 1, 2, 1), {"training": False, "channel_axis": (1, 2)}, None),
        ((65536, 2, 2, 1), {"training": False}, "at most 65535"),
        ((880802, 2), {}, "at most 131070"),
        ((8, 2), {"ddof": 1}, "ddof=0 only"),
    ],
)
def test_a_refusal_names_the_limit_and_falls_back(shape, options, limit):
    case = Case.around(normal(shape), **options)
    if limit:
        with pytest.raises(nbnorm.BackendError, match=limit):
            CUDNN.run(case)
    assert_within_tolerance(case, case.run(("cudnn", "cuda"), False))


@needs_cudnn
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "training"), [((65536, 1, 1, 1), False), ((140000, 1), True), ((880802, 1, 2), True)]
)
def test_a_tall_batch_works_or_names_its_limit(shape, training, mode):
    case, refusal = Case.around(normal(shape), training=training), "at most"
    try:
        Runner(nbnorm.cudnn.Backend(mode)).check(case, backward=None if training else "cuda")
    except nbnorm.BackendError as error:
        refusal = str(error)
    assert "at most" in refusal


@needs_cudnn
def test_there_is_no_backward_for_inference():
    with pytest.raises(nbnorm.BackendError, match="no backward for inference"):
        CUDNN.run(Case.around(normal((4, 2, 3)), training=False))


@needs_cudnn
@pytest.mark.parametrize("flagged", [False, True])
def test_an_overflow_leaves_everything_as_it_was(cupy, monkeypatch, flagged):
    """No finite input is known to set cuDNN 9's flag on every card, so the test sets it."""
    from nbnorm.cudnn.batch_norm.binding import Normalization

    backend = nbnorm.cudnn.Backend("persistent", check_overflow=True)
    case = Case.around(channels_last(normal((16, 64, 14, 14), "float16")))
    if not flagged:
        Runner(backend).check(case)
        return
    monkeypatch.setattr(
        Normalization, "runtime_error", lambda _: "CUDNN_STATUS_RUNTIME_FP_OVERFLOW"
    )
    x, mean, variance = to_device(case.x), cupy.zeros(64, "f"), cupy.zeros(64, "f")
    with pytest.raises(nbnorm.BackendError, match="persistent mode overflowed"):
        nbnorm.batch_norm(x, running_mean=mean, running_var=variance, out=x, backend=backend)
    assert (to_host(x) == case.x).all()
    assert not mean.any()
    assert not variance.any()


@needs_cudnn
def test_small_gradients_survive_another_back_ends_forward():
    problem = Problem((1, 16384, 1), channel_axis=-1, eps=1e-12, scale=1e-6, dy_scale=1e-3)
    assert replay(problem, backends=["cuda", "cudnn"]).coverage["checks"]["crossed"] == 2


@pytest.mark.gpu
def test_without_cudnn_a_tuple_falls_back(cupy, monkeypatch):
    monkeypatch.setattr(library, "_search", lambda: "cuDNN 9 was not found")
    x = cupy.asarray(varied((4, 3, 5)))
    with pytest.raises(nbnorm.BackendError, match="not found"):
        nbnorm.batch_norm(x, backend="cudnn")
    y, saved = nbnorm.batch_norm(x, backend=("cudnn", "cuda"))
    assert saved.backend == "cuda"
    assert np.isfinite(nbnorm.batch_norm_backward(y, saved).dx.get()).all()


def test_a_back_end_can_be_pickled():
    pickled = pickle.dumps(nbnorm.cudnn.Backend("persistent", check_overflow=True))
    assert pickle.loads(b"cnbnorm.backends.cudnn\nCudnnBackend\n.") is nbnorm.cudnn.Backend  # 0.1.0
    assert vars(pickle.loads(pickled)) == {"mode": "persistent", "check_overflow": True}


class FakeBinary:
    """Every function returns `status`."""

    def __init__(self, version, status=0):
        self.cudnnGetVersion = lambda: version
        self.cudnnGetErrorString = lambda status: b"STATUS_%d" % status
        for name in library._ARGUMENTS:
            setattr(self, name, lambda *_: status)


def test_another_major_version_is_refused():
    with pytest.raises(nbnorm.BackendError, match=r"cuDNN 9 is needed.*8907.*pip install"):
        library.Library(FakeBinary(8907))


@pytest.mark.parametrize(
    ("status", "kind"),
    [(2003, nbnorm.BackendError), (3000, nbnorm.BackendError), (5000, library.CudnnError)],
)
def test_only_a_refusal_may_fall_back(status, kind):
    with pytest.raises(kind, match=f"cudnnSetStream returned STATUS_{status}"):
        library.Library(FakeBinary(91900, status)).call("cudnnSetStream", 0, 0)


@needs_cudnn
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_fused_relu(dtype, residual):
    x = channels_last(normal((16, 64, 14, 14), dtype))
    case = Case.around(x, residual=residual, activation="relu")
    # cuDNN may round before it looks at the sign, so its kink is as wide as y's last place.
    case.dy[np.abs(case.forward().z) < 0.05] = 0
    CUDNN.check(case)
    if residual:
        with pytest.raises(nbnorm.BackendError, match="needs its own forward"):
            CUDNN.run(case, backward="cuda")
    else:
        CUDNN.check(case, backward="cuda")
    with pytest.raises(nbnorm.BackendError, match="needs cuDNN's own forward"):
        case.run("cuda", False, "cudnn")


@needs_cudnn
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("nchw", {"activation": "relu"}),
        ("nhwc", {"activation": "silu"}),
        ("nhwc", {"residual": True}),
        ("nhwc", {"activation": "relu", "training": False}),
    ],
)
def test_what_cudnn_does_not_fuse_falls_back(layout, options):
    case = Case.around(LAYOUTS[layout](normal((4, 8, 3, 3))), **options)
    with pytest.raises(nbnorm.BackendError, match="cuDNN fuses only ReLU"):
        CUDNN.run(case)
    assert_within_tolerance(case, case.run(("cudnn", "cuda"), False))
