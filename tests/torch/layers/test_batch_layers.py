"""The torch layers do what the stock ones do, on our kernels."""

import copy
import pickle
import subprocess
import sys
import weakref

import pytest

import nbnorm

from ...support import ROOT
from ...support.layers import SHAPE, assert_same_step, on_our_kernels, pair, step

torch = pytest.importorskip("torch")
nn, ours = torch.nn, nbnorm.torch
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran")


def test_the_package_is_imported_on_first_use():
    code = "import sys, nbnorm; sys.modules['torch'] = None; nbnorm.torch"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "[torch] extra" in done.stderr
    assert not hasattr(nbnorm, "jax")


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.5}],
    ids=str,
)
def test_training_then_inference(device, options):
    layer, exact = pair(device, **options)
    for training in (True, True, True, False):
        x = torch.randn(SHAPE, device=device) + 2
        y, *_ = assert_same_step(layer.train(training), exact.train(training), x)
        assert on_our_kernels(y)
    with torch.inference_mode():
        assert torch.equal(layer(x), y)


def test_statistics_frozen_in_training(device):
    layer, exact = pair(device)
    layer.track_running_stats = exact.track_running_stats = False
    assert_same_step(layer, exact, torch.randn(SHAPE, device=device))
    assert layer.num_batches_tracked == 0


@pytest.mark.parametrize("shape", [(9, 6), (4, 7, 6), (4, 5, 3, 6), (2, 3, 2, 5, 6)], ids=str)
def test_channels_last_stays_so(device, shape):
    x = torch.randn(shape, device=device).movedim(-1, 1)
    y, dx, *_ = assert_same_step(*pair(device, x.dim()), x)
    assert on_our_kernels(y)
    assert y.stride() == dx.stride() == x.stride()


@pytest.mark.parametrize(("name", "tolerance"), [("float16", 2e-3), ("bfloat16", 1.6e-2)])
def test_autocast_and_whole_model_half(device, name, tolerance):
    dtype = getattr(torch, name)
    layer, exact = pair(device)
    x = torch.randn(SHAPE, device=device).to(dtype)
    with torch.autocast(device, dtype):
        y, dx, dweight, *_ = assert_same_step(layer, exact, x, tolerance)
    assert on_our_kernels(y)
    assert (y.dtype, dx.dtype, dweight.dtype) == (dtype, dtype, torch.float32)

    exact.load_state_dict(layer.to(dtype).state_dict())
    y, _, dweight, *_ = assert_same_step(layer, exact, x, tolerance)
    assert on_our_kernels(y)
    assert dweight.dtype == dtype


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_keeps_its_accuracy_far_from_zero(device, create_graph):
    layer, exact = pair(device)
    x = (torch.randn(SHAPE, device=device) + 1e6).requires_grad_()
    dy = torch.randn_like(x)
    (dx,) = torch.autograd.grad(layer(x), x, dy, create_graph=create_graph)
    expected = step(exact, x.cpu().double() - 1e6, dy.cpu().double())[1]
    assert_close(dx.cpu().double(), expected, rtol=2e-5, atol=2e-5)


def test_an_empty_batch(device):
    assert_same_step(*pair(device), torch.empty(0, 6, 5, 3, device=device))


def test_an_in_place_relu_afterwards(device):
    models = [nn.Sequential(layer, nn.ReLU(inplace=True)) for layer in pair(device)]
    assert_same_step(*models, torch.randn(SHAPE, device=device))


def test_a_changed_input_is_noticed():
    x = torch.randn(SHAPE)
    y = pair()[0](x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    layer, _ = pair(device)
    x, dy = torch.randn(2, *SHAPE, device=device)
    expected = step(layer, x, dy)[1]
    x.requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).backward(dy)
    assert_close(x.grad, expected)


def test_saved_tensor_hooks_may_free_x_and_change_its_layout(device):
    layer, _ = pair(device)
    source = torch.randn(SHAPE, device=device).to(memory_format=torch.channels_last)
    dy = torch.randn_like(source)
    expected = step(layer, source, dy)[1]

    def pack(tensor):
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    x = source.requires_grad_().clone()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = layer(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None
    y.backward(dy)
    assert_close(source.grad, expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_gradcheck_and_gradgradcheck(training, affine):
    x, weight, bias, mean, var = (
        torch.rand(shape, dtype=torch.float64) + 0.5 for shape in [(3, 2, 2), 2, 2, 2, 2]
    )
    inputs = [tensor.requires_grad_() for tensor in ([x, weight, bias] if affine else [x])]

    def function(x, *parameters):
        return ours.batch_norm(x, mean.clone(), var.clone(), *parameters, training=training)

    y = function(*inputs)
    assert on_our_kernels(y)
    assert torch.autograd.gradcheck(
        function, inputs, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs)
    # gradgradcheck holds the differentiable backward only to itself.
    dy = torch.randn_like(y)
    plain = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    assert_close(torch.autograd.grad(y, inputs, dy, create_graph=True), plain)


def test_a_gradient_with_no_memory():
    x = torch.randn(SHAPE, requires_grad=True)
    pair()[0](x).sgn().sum().backward()  # sgn's gradient is a zero tensor at address 0
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((4, 6, 5), "float32", {}),
        ((1, 6, 1, 1), "float32", {}),
        ((4, 5, 2, 2), "float32", {}),
        (SHAPE, "float64", {}),
        (SHAPE, "int64", {}),
        (SHAPE, "float32", {"eps": -1.0}),
    ],
    ids=str,
)
def test_errors_are_torchs(shape, dtype, options):
    x = torch.ones(shape, dtype=getattr(torch, dtype))
    with pytest.raises((ValueError, RuntimeError)) as expected:
        nn.BatchNorm2d(6, **options)(x)
    layer = ours.BatchNorm2d(6, **options)
    with pytest.raises(expected.type) as got:
        layer(x)
    assert str(got.value) == str(expected.value)
    assert not layer.running_mean.any()


def test_what_only_torch_takes_is_announced():
    with pytest.warns(UserWarning, match="eps must be finite"):
        y = ours.BatchNorm2d(6, eps=float("inf"))(torch.randn(SHAPE))
    assert not y.any()


def test_meta_tensors_and_transforms_go_to_torch():
    assert ours.BatchNorm2d(6, device="meta")(torch.empty(SHAPE, device="meta")).shape == SHAPE
    layer = pair()[0].eval()
    x = torch.randn(2, *SHAPE)
    assert_close(torch.vmap(layer)(x), torch.stack([layer(part) for part in x]))
    with torch.device("cpu"):  # a function mode, but no reason to step aside
        assert on_our_kernels(layer(x[0]))


def network():
    return nn.Sequential(nn.Conv2d(6, 6, 1), nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()))


def test_convert_and_revert_change_only_the_layers_classes():
    model = network().eval()
    layer, state, calls = model[1][0], model.state_dict(keep_vars=True), []
    layer.register_forward_hook(lambda module, *_: calls.append(type(module)))
    for change in (ours.convert, ours.convert, ours.revert):
        assert change(model) is model
        model(torch.randn(SHAPE))
        assert model[1][0] is layer
        assert isinstance(layer, nn.BatchNorm2d)
        assert not layer.training
        now = model.state_dict(keep_vars=True)
        assert list(now) == list(state)
        assert all(now[key] is state[key] for key in state)
    assert calls == [ours.BatchNorm2d, ours.BatchNorm2d, nn.BatchNorm2d]
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        ours.convert(state)


def test_a_forward_of_the_users_is_left_alone():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.BatchNorm2d(6)
    patched.forward = lambda x: x
    model = ours.convert(nn.Sequential(Doubled(6), patched))
    assert [type(layer) for layer in model] == [Doubled, nn.BatchNorm2d]


def test_pickling_and_copying():
    model, x = ours.convert(network()), torch.randn(SHAPE)
    y = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin[1][0]) is ours.BatchNorm2d
        assert torch.equal(twin(x), y)


def test_fx_keeps_the_layer_whole():
    model, x = ours.convert(network()), torch.randn(SHAPE)
    model[1][0].register_forward_hook(lambda module, inputs, y: y + 1)
    traced = torch.fx.symbolic_trace(model)
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["0", "1.0", "1.1"]
    for training in (True, False):
        assert torch.equal(traced.train(training)(x), model.train(training)(x))


def test_fx_knows_whose_node_it_is():
    def owners(model):
        nodes = torch.fx.symbolic_trace(model).graph.nodes
        return [list(node.meta.get("nn_module_stack", ())) for node in nodes]

    assert owners(ours.convert(network())) == owners(network())


def test_export_gives_plain_batch_norm():
    model, x = ours.convert(network()).eval(), torch.randn(SHAPE)
    program = torch.export.export(model, (x,))
    assert torch.ops.aten.batch_norm.default in [node.target for node in program.graph.nodes]
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_one_compiled_graph_serves_every_size(device, momentum):
    torch.compiler.reset()
    layer, exact = pair(device, momentum=momentum)
    model = torch.compile(nn.Sequential(layer), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(model, exact, torch.randn(SHAPE, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(model, exact, torch.randn(7, 6, 2, 9, device=device))


def test_a_compiled_cumulative_average_reads_nothing_back():
    torch.compiler.reset()
    layer, targets = ours.BatchNorm1d(1, momentum=None), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for batch_mean, running_mean in [(1, 1), (2, 1.5), (6, 3)]:
        compiled(torch.tensor([[-1.0], [1.0]]) + batch_mean)
        assert layer.running_mean.item() == pytest.approx(running_mean)
    assert any("batch_norm" in target for target in targets)
    assert not any("item" in target or "float" in target for target in targets)


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_captured_step_replays_as_eager_steps(momentum):
    eager, _ = pair("cuda", momentum=momentum)
    captured = copy.deepcopy(eager)
    x, dy = torch.randn(SHAPE, device="cuda"), torch.randn(SHAPE, device="cuda")
    step(copy.deepcopy(eager), x, dy)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(captured, x, dy)
    for _ in range(10):
        x.normal_()
        dy.normal_()
        graph.replay()
        assert_close(results, step(eager, x, dy))
    assert captured.num_batches_tracked == 10


@pytest.mark.gpu
def test_a_repeated_call_is_not_planned_again_unless_its_tensors_differ(monkeypatch):
    from nbnorm.torch.ops import launches

    layer, exact = pair("cuda")
    storage = torch.randn(361, device="cuda")
    aligned, shifted = storage[:360].view(SHAPE), storage[1:361].view(SHAPE)
    inputs = [aligned, shifted, aligned.to(memory_format=torch.channels_last), aligned.half()]
    for planned in (True, False):
        if not planned:
            monkeypatch.delattr(launches, "run_forward")
            monkeypatch.delattr(launches, "run_backward")
        for x in inputs:
            for training in (True, False):
                exact.load_state_dict(layer.state_dict())
                dy = torch.randn_like(x)
                results = step(layer.train(training), x, dy)
                expected = step(exact.train(training), x.cpu().double(), dy.cpu().double())
                tolerance = 2e-3 if x.dtype == torch.float16 else 2e-5
                assert_close(
                    results,
                    expected,
                    rtol=tolerance,
                    atol=tolerance,
                    check_device=False,
                    check_dtype=False,
                )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_gradient_in_another_layout_is_planned_once(device, layout, monkeypatch):
    from nbnorm.torch.ops import launches

    (layer, exact), x = pair(device), torch.randn(SHAPE).to(memory_format=layout)
    broadcast = torch.randn(4, 6, 1, 1)
    for planned in (True, False):
        if device == "cuda" and not planned:
            monkeypatch.delattr(launches, "run_backward")
        for dy in broadcast, torch.randn(SHAPE[::-1]).permute(3, 2, 1, 0):
            results = step(layer, x.to(device), dy.to(device).expand(SHAPE))
            expected = step(exact, x.double().contiguous(), dy.double().expand(SHAPE).contiguous())
            assert_close(
                results, expected, rtol=2e-5, atol=2e-5, check_device=False, check_dtype=False
            )


def test_a_pruned_weight(device):
    from torch.nn.utils import prune

    layers = pair(device)
    for layer in layers:
        prune.l1_unstructured(layer, "weight", 0.5)
    y, *_ = assert_same_step(*layers, torch.randn(SHAPE, device=device))
    assert on_our_kernels(y)


def test_frozen_parameters_get_no_gradient(device):
    layer, exact = pair(device)
    x, dy = torch.randn(2, *SHAPE, device=device)
    for training in (True, False):
        _, dx, *gradients = step(layer.requires_grad_(False).train(training), x, dy)[:4]
        expected = step(exact.train(training), x.cpu().double(), dy.cpu().double())[1]
        assert_close(dx.cpu().double(), expected, rtol=2e-5, atol=2e-5)
        assert gradients == [None, None]


@pytest.mark.parametrize("momentum", [0.1, None])
def test_tensors_that_start_at_any_byte(momentum):
    """As they may in a safetensors file."""
    layer, exact = pair(momentum=momentum)
    for tensor in layer.state_dict(keep_vars=True).values():
        memory = bytearray(b"\0" + tensor.detach().numpy().tobytes())
        tensor.data = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    for _ in range(3):
        assert on_our_kernels(assert_same_step(layer, exact, torch.randn(SHAPE) + 1)[0])
