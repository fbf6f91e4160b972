"""After `patch_inductor()`, Inductor does what our back end does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from ...support import python
from ...support.blocks import Block
from ...support.layers import SHAPE, assert_same_step, ours

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from torch._inductor import compile_fx  # noqa: E402

from nbnorm.torch.compiler import backend  # noqa: E402

from ...support.compiling import block_with, with_exact_twin  # noqa: E402


def a_step(compiler="inductor", block=Block):
    model, exact = with_exact_twin(block())
    assert_same_step(torch.compile(model, backend=compiler), exact, torch.randn(SHAPE), 1e-4)


def test_it_is_on_only_while_asked_for(counts):
    entry_point = compile_fx.compile_fx
    a_step()
    first = ours.patch_inductor()
    with ours.patch_inductor():
        a_step()
    a_step(torch._dynamo.lookup_backend("inductor"))
    first.undo()
    first.undo()
    a_step()
    assert counts == [0, 2, 2, 0]
    assert compile_fx.compile_fx is entry_point


def test_beside_our_back_end_and_in_another_thread(counts):
    with ours.patch_inductor(), ThreadPoolExecutor(1) as pool:
        a_step(backend)
        pool.submit(a_step).result()
    assert counts == [2, 2]


def test_a_checkpoint_and_a_cond(counts):
    model, exact = with_exact_twin(
        block_with(
            "y = checkpoint(self.residual, x, use_reentrant=False)\n"
            "branch = lambda y: F.relu(F.group_norm(y, 2))\n"
            "return torch.cond(y.sum() > 0, branch, torch.sin, (y,))"
        )
    )
    exact.forward = lambda x: nn.functional.group_norm(exact.residual(x), 2).relu()
    with ours.patch_inductor():
        assert_same_step(torch.compile(model, fullgraph=True), exact, torch.randn(SHAPE), 1e-4)
    assert counts == [2]


def test_a_missing_entry_point_is_an_error(monkeypatch):
    monkeypatch.delattr(compile_fx, "compile_fx")
    with pytest.raises(RuntimeError, match="patch_inductor does not know torch"):
        ours.patch_inductor()


def test_importing_patches_nothing_and_loads_no_compiler():
    done = python(
        "-c", "import sys, nbnorm.torch; print('torch._inductor.compile_fx' in sys.modules)"
    )
    assert done.stdout.split() == ["False"], done.stderr


def test_the_caches_the_options_and_a_pass_of_the_users(device, tmp_path, monkeypatch):
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Counting(CustomGraphPass):
        calls = 0

        def __call__(self, graph):
            Counting.calls += 1

        def uuid(self):
            return tmp_path.name + str(tmp_path.stat().st_mtime_ns)

    def runs_our_operator():
        counters.clear()
        with torch.no_grad(), torch.profiler.profile() as profiler:
            y = torch.compile(copy.deepcopy(stock), options={"post_grad_custom_pre_pass": own})(x)
        assert_close(y, copy.deepcopy(stock)(x), rtol=1e-4, atol=1e-4)
        ran = any(event.key.startswith("nbnorm::forward") for event in profiler.key_averages())
        return ran, counters["inductor"]["fxgraph_cache_hit"]

    stock, x = nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()).to(device), torch.randn(SHAPE).to(device)
    own, counters, seen = Counting(), torch._dynamo.utils.counters, []
    for _ in range(2):
        seen.append(runs_our_operator())
        with ours.patch_inductor():
            seen.append(runs_our_operator())
    assert seen == [(False, 0), (True, 0), (False, 1), (True, 1)]
    assert Counting.calls == 2
    with torch._inductor.config.patch(pre_grad_custom_pass=own), ours.patch_inductor():
        assert runs_our_operator()[0]
    assert Counting.calls == 4
