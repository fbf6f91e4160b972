"""A network that splits and concatenates channels gets no copies round our operators."""

import pytest

from ...support.layers import assert_same_step, channels_last

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from nbnorm.torch.compiler import backend  # noqa: E402
from nbnorm.torch.ops import library  # noqa: E402

from ...support.compiling import with_exact_twin, without_code_generation  # noqa: E402

SHAPE = 4, 16, 5, 6
SPLITS = {
    "chunk": lambda y: y.chunk(2, 1),
    "split": lambda y: torch.split(y, 8, 1),
    "slices": lambda y: (y[:, :8], y.narrow(1, 8, 8)),
}


class CrossStage(nn.Module):
    """As in YOLO and CSPDarknet."""

    def __init__(self, split):
        super().__init__()
        self.split, self.outer, self.inner = split, nn.BatchNorm2d(16), nn.BatchNorm2d(8)
        self.narrow, self.wide = nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(24, 16, 1, bias=False)
        self.last = nn.BatchNorm2d(16)

    def forward(self, x):
        first, second = self.split(F.silu(self.outer(x)))
        y = self.wide(torch.cat([first, second, F.silu(self.inner(self.narrow(second)))], 1))
        return (self.last(y).flatten(2).contiguous() * 2).view(y.shape)  # a contiguous gradient


def models(split, device):
    return with_exact_twin(CrossStage(split).to(memory_format=torch.channels_last), device)


def test_inductor_lays_dy_out_like_x(device, monkeypatch):
    seen, replay = [], library.replay

    def noting(key, arguments):
        if type(arguments) is tuple:  # a backward's
            seen.append((arguments[0].stride(1), arguments[-1].stride(1)))
        return replay(key, arguments)

    monkeypatch.setattr(library, "replay", noting)
    model, exact = models(SPLITS["chunk"], device)
    # As on a GPU, where torch 2.11 then makes the gradient of the split contiguous too.
    options = {"force_pointwise_cat": True, "layout_optimization": False, "fx_graph_cache": False}
    compiled = torch.compile(model, backend=backend, fullgraph=True, options=options)
    assert_same_step(compiled, exact, channels_last(torch.randn(SHAPE, device=device)), 2e-2)
    assert seen == [(1, 1)] * 3


def saved_by_a_right_step(split):
    """The tensors that a forward keeps."""
    (model, exact), saved = models(split, "cpu"), []
    compiled = torch.compile(model, backend=without_code_generation)
    assert_same_step(compiled, exact, x := channels_last(torch.randn(SHAPE)), 1e-3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x.requires_grad_())
    return saved


def unused_bytes(tensors):
    return {len(tensor.untyped_storage()) - tensor.nbytes for tensor in tensors}


@pytest.mark.parametrize("split", SPLITS)
def test_the_backward_keeps_no_slice_that_a_convolution_reads(split):
    saved = saved_by_a_right_step(SPLITS[split])
    assert unused_bytes(saved) == {0}
    # The three norms' inputs, and the concatenation.
    assert sorted(t.shape[1] for t in saved if t.shape[2:] == SHAPE[2:]) == [8, 16, 16, 24]


def changed_through_the_whole(y):
    first, second = y[:, :8], y[:, 8:]
    y.mul_(3)
    return first, second


def changed_through_another_slice(y):
    first, second = y[:, :8], y[:, 8:]
    y[:, 4:12].mul_(3)
    return first, second


@pytest.mark.parametrize("split", [changed_through_the_whole, changed_through_another_slice])
def test_a_slice_that_was_changed_is_kept_but_not_the_rest(split):
    assert unused_bytes(saved_by_a_right_step(split)) == {0}


def test_a_recomputed_slice_is_exact_under_an_offset():
    model, exact = models(SPLITS["chunk"], "cpu")
    x = channels_last(torch.randn(SHAPE) + 1e6)
    y = torch.compile(model, backend=without_code_generation)(x)
    torch.testing.assert_close(y.double(), exact(x.double()), rtol=1e-4, atol=1e-4)
