"""`torch.compile(backend="nbnorm")` fuses what it may, and changes no result."""

import gc
import re
import tomllib
from pkgutil import resolve_name

import pytest

from ...support import ROOT
from ...support.blocks import Block
from ...support.layers import SHAPE, assert_same_step, ours

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close


from nbnorm.torch.compiler import backend  # noqa: E402

from ...support.compiling import Traced, block_with, with_exact_twin  # noqa: E402

FORWARDS = {
    "return self.act(self.bn1(x))": "relu",
    "return self.bn1(x).relu()": "relu",
    "return F.leaky_relu(F.dropout(self.bn1(x), 0.0), 0.3)": "leaky_relu",
    "return F.hardtanh(self.bn1(x), 0.0, 6.0) + F.hardswish(self.bn2(x))": "hardswish relu6",
    "return F.gelu(self.bn1(x)) + F.silu(self.bn2(x), inplace=True)": "gelu silu",
    "return F.gelu(self.bn1(x), approximate='tanh') * F.hardtanh(self.bn2(x))": "nothing nothing",
    "return torch.relu(x + self.bn1(x))": "add+relu",
    "return F.leaky_relu(self.bn1(x) + x, 0.2)": "add+leaky_relu",
    "return F.leaky_relu(self.bn1(x) + x, -0.2)": "add",
    "return F.leaky_relu(self.bn1(x), 0.0)": "nothing",
    "return F.silu(self.bn1(x) + x)": "add",
    "y = self.bn1(x)\ny += self.bn2(x * x)\nreturn self.act(y)": "add+relu nothing",
    "a, b = self.bn1(x), self.bn2(x)\nreturn F.relu(a) * F.mish(b)": "mish relu",
    "return self.act(self.bn1(self.act(self.bn1(x)) + x))": "relu relu",
    # Something else reads or changes a value.
    "y = self.bn1(x)\nreturn F.relu(y) + y": "nothing",
    "y = self.bn1(x)\ny.relu_()\nreturn y * 2": "relu",
    "y = self.bn1(x)\nview = y.flatten()\ny.relu_()\nreturn view.view_as(x)": "nothing",
    "y = self.bn1(x) + x\nreturn F.relu(y) * y": "add",
    "y = self.bn1(x)\nreturn (y + x) * y": "nothing",
    "y = self.bn1(x)\nreturn y + y": "nothing",
    "y = x * 2\nview = y.mT\ny += self.bn1(x)\nreturn F.relu(y) + view.mT": "nothing",
    "z = x * 2\ny = self.bn1(x)\nz.mul_(3)\nreturn F.relu(y + z)": "nothing",
    "z = x * 2\nv = z.mT\ny = self.bn1(x)\nv.mul_(3)\nreturn F.relu(y + z)": "nothing",
    "y = F.leaky_relu(self.bn1(x) + x)\nreturn y.mul_(-2)": "add+leaky_relu",
    "y = self.bn1(x)\nwith torch.no_grad():\n y = F.relu(y)\nreturn y * x * self.bn1.bias[0] "
    "* self.bn1.weight[0]": "nothing",
    "y = self.bn1.running_var * 2\nreturn self.bn1(x) + y.view(-1, 1, 1)": "nothing",
    "y = self.bn1.running_mean[:1] * 2\n"
    "return checkpoint(self.bn1, x, use_reentrant=False) + y": "nothing",
    # The add is not one that the kernels do.
    "return F.relu(self.bn1(x) + x.mean(0))": "nothing",
    "return F.relu(torch.add(self.bn1(x), x, alpha=2))": "nothing",
    "return F.relu(self.bn1(x) + x.double()).to(x.dtype)": "nothing",
    "return (x + self.bn1(x.mT.contiguous().mT)).view(-1).view_as(x)": "nothing",
    # Other inputs, and other callers.
    "return self.act(self.bn1(x[:, :, ::2])).repeat(1, 1, 2, 1)[:, :, :5]": "relu",
    "return F.relu(F.batch_norm(x, None, None, training=True))": "relu",
    "return checkpoint(self.residual, x, use_reentrant=False)": "add+relu relu",
    "return torch.vmap(lambda x: F.batch_norm(x, None, None, training=True))(x)": "left",
}


@pytest.mark.parametrize("source", FORWARDS)
def test_only_what_is_safe_is_fused(source):
    (model, exact), traced = with_exact_twin(block_with(source)), Traced()
    for twin in (model, exact):  # so that each has a gradient
        for name, parameter in twin.named_parameters():
            parameter.requires_grad_(name[:3] in source or "residual" in source)
    compiled, x = torch.compile(model, backend=traced, fullgraph=True), torch.randn(SHAPE)
    results = []
    for twin, source_x in (compiled, x), (exact, x.double()):
        y = twin(source_x.requires_grad_())
        inputs = [source_x, *(p for p in twin.parameters() if p.requires_grad)]
        results.append([y, *torch.autograd.grad(y.sin().sum(), inputs)])
    assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert sorted(traced.fused) == FORWARDS[source].split()
    if "checkpoint" not in source:  # eager updates them again when it recomputes
        assert_close(model.state_dict(), exact.state_dict(), check_dtype=False)


def test_a_checkpoint_updates_the_statistics_once():
    model, exact = with_exact_twin(
        block_with("return checkpoint(self.residual, x, use_reentrant=False)")
    )
    compiled = torch.compile(model, backend=Traced(), fullgraph=True)
    exact.forward = exact.residual
    assert_same_step(compiled, exact, torch.randn(SHAPE))


def test_frozen_layers_and_inference_are_left_to_inductor():
    (model, exact), traced = with_exact_twin(Block()), Traced()
    compiled = torch.compile(model, backend=traced, fullgraph=True)
    for twin in (model, exact):
        twin.bn1.eval()
    assert_same_step(compiled, exact, torch.randn(SHAPE))
    assert_same_step(compiled.eval(), exact.eval(), torch.randn(SHAPE))
    assert traced.fused == ["left", "add+relu", "left", "left"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_without_gradients(mode):
    (model, exact), traced, x = with_exact_twin(Block()), Traced(), torch.randn(SHAPE)
    with mode():
        assert_close(torch.compile(model, backend=traced)(x), exact(x.double()).float())
    assert_close(model.state_dict(), exact.state_dict(), check_dtype=False)
    assert traced.fused == ["relu", "add+relu"]


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"keep_when_compiled": True}], ids=str)
def test_a_converted_model_with_dynamic_shapes(device, options, momentum):
    (model, exact), traced = with_exact_twin(Block(), device), Traced()
    for twin in (model, exact):
        twin.bn1.momentum = momentum
    ours.convert(model, **options)
    compiled = torch.compile(model, backend=traced, fullgraph=True, dynamic=True)
    assert_same_step(compiled, exact, torch.randn(SHAPE, device=device), 1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, exact, torch.randn(7, 6, 2, 9, device=device), 1e-4)
    assert traced.fused == ["relu", "add+relu"]


def test_a_kept_layer_with_no_running_statistics(device):
    layers = nn.BatchNorm2d(6, track_running_stats=False), nn.ReLU()
    (model, exact), traced = with_exact_twin(nn.Sequential(*layers), device), Traced()
    compiled = torch.compile(ours.convert(model, keep_when_compiled=True), backend=traced)
    assert_same_step(compiled, exact, torch.randn(SHAPE, device=device), 1e-4)
    assert traced.fused == ["relu"]


def test_a_stock_cumulative_average():
    model, exact = with_exact_twin(nn.Sequential(nn.BatchNorm2d(6, momentum=None), nn.ReLU()))
    compiled = torch.compile(model, backend=Traced())
    for _ in range(3):
        assert_same_step(compiled, exact, torch.randn(SHAPE))


def test_a_view_of_the_result_for_a_transposed_input(device):
    def flattened(x):
        y = F.batch_norm(x.mT, None, None, training=True)
        return y.view(4, -1).view_as(y) if y.is_contiguous() else y

    x = torch.randn(4, 25, 6, device=device)
    assert_close(torch.compile(flattened, backend=Traced())(x), flattened(x))


def test_autocast(device):
    block = Block(lambda: nn.Conv2d(6, 6, 1, bias=False))
    (model, exact), traced = (
        with_exact_twin(nn.Sequential(nn.Conv2d(6, 6, 1), block), device),
        Traced(),
    )
    x = torch.randn(SHAPE)
    with torch.autocast(device, torch.float16):
        y = torch.compile(model, backend=traced, fullgraph=True)(x.to(device))
    y.sum().backward()
    assert (y.dtype, model[1].bn1.weight.grad.dtype) == (torch.float16, torch.float32)
    assert_close(y.cpu().double(), exact(x.double()), rtol=2e-2, atol=2e-2)
    assert traced.fused == ["relu", "add+relu"]


class Heavy(nn.Module):
    """It fills one of DistributedDataParallel's buckets, at which Dynamo cuts the graph."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.empty(300_000))

    def forward(self, x):
        return x * x.roll(1, 1) * self.gains.amax()


def test_distributed_data_parallel(tmp_path):
    from torch import distributed

    (model, exact), traced = with_exact_twin(Block(Heavy)), Traced()
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        assert_same_step(torch.compile(wrapped, backend=traced), exact, torch.randn(SHAPE), 1e-4)
        del wrapped  # DDP can deadlock if it is the one to free the group
        gc.collect()
    finally:
        distributed.destroy_process_group()
    assert traced.fused == ["relu", "add+relu"]
    assert traced.graphs > 1


def test_inductor_adds_no_copies_round_a_channels_first_model():
    from torch._inductor.utils import run_and_get_code

    block = Block(lambda: nn.Conv2d(6, 6, 3, padding=1, bias=False), shortcut=True)
    model, exact = with_exact_twin(nn.Sequential(block, nn.Conv2d(6, 6, 1)))
    options = {"force_layout_optimization": True, "fx_graph_cache": False}
    compiled = torch.compile(model, backend=backend, fullgraph=True, options=options)
    _, (forward, backward) = run_and_get_code(
        assert_same_step, compiled, exact, torch.randn(SHAPE), 1e-3
    )
    calls = re.findall(
        r"= (?:extern_kernels|torch\.ops\.nbnorm)\.([a-z_]+?)[(_]|^ +(cpp)_", forward, re.M
    )
    between = "".join(name[0] if name else "." for name, _ in calls).strip(".")
    assert between.replace(".c", "c") == "cfcfcfc"  # a convolution's weight may be copied
    assert len(re.findall(r"= torch\.ops\.nbnorm\.backward", backward)) == 3


@pytest.mark.gpu
def test_cuda_graphs():
    model, exact = with_exact_twin(Block(), "cuda")
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # a warm-up, the capture and replays
        assert_same_step(compiled, exact, torch.randn(40, 6, 32, 32, device="cuda"), 2e-3)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert torch._inductor.cudagraph_trees.get_manager(0, False).roots


def test_options_go_to_inductor():
    compiled = torch.compile(Block(), backend=backend, options={"no_such_option": True})
    with pytest.raises(RuntimeError, match="no_such_option"):
        compiled(torch.randn(SHAPE))


def test_the_entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["torch_dynamo_backends"]["nbnorm"]) is backend
