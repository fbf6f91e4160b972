"""A torch that has lost a private name costs speed, and nothing else."""

import ast
import importlib.util
import re
import shutil
import sys
from functools import reduce

import pytest

from ..support import ROOT
from ..support.blocks import Block
from ..support.layers import SHAPE, assert_same_step, on_our_kernels, ours, pair
from ..support.observers import OBSERVERS, checkpointed_gradients

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

PRIVATE = ROOT / "nbnorm/torch/_private.py"
NAMES = [
    *re.findall(r'_find\(\s*"([\w.]+)"', PRIVATE.read_text()),
    "autograd.forward_ad._current_level",
    "compiler._is_exporting_flag",
    "nn.modules.module._global_forward_hooks",
]
HOOKS = "_C._autograd._top_saved_tensors_default_hooks"
NO_PUBLIC_WAY = {  # without these we cannot tell that nothing is watching, so torch's code runs
    "_C._len_torch_dispatch_stack",
    "_C._are_functorch_transforms_active",
    "autograd.forward_ad._current_level",
}


class Without:
    """One of torch's namespaces with a dotted name taken out. torch itself still needs it."""

    def __init__(self, real, gone):
        vars(self).update(real=real, gone=gone)

    def __getattr__(self, name):
        if [name] in self.gone:
            raise AttributeError(name)
        deeper = [path[1:] for path in self.gone if path[0] == name]
        return Without(getattr(self.real, name), deeper) if deeper else getattr(self.real, name)

    def __call__(self, *args, **kwargs):
        return self.real(*args, **kwargs)


def load_without(names, monkeypatch):
    """A second copy of `nbnorm.torch`, whose `_private` does not find the names."""
    from nbnorm.torch.ops import library

    def module(name, path):
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, made := importlib.util.module_from_spec(spec))
        return made

    package = module("nbnorm.newer", PRIVATE.with_name("__init__.py"))
    private = module("nbnorm.newer._private", PRIVATE)
    monkeypatch.setitem(sys.modules, "nbnorm.newer.ops.library", library)  # it registers once
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    newer = Without(torch, [name.split(".") for name in names])
    tree = ast.parse(PRIVATE.read_text())
    tree.body = [n for n in tree.body if not re.match("(import|from) torch", ast.unparse(n))]
    vars(private).update(torch=newer, nn=newer.nn, Tensor=torch.Tensor)
    vars(private).update(forward_ad=newer.autograd.forward_ad, checkpoint=checkpoint)
    exec(compile(tree, PRIVATE, "exec"), vars(private))
    package.__spec__.loader.exec_module(package)
    return package


@pytest.fixture
def without(monkeypatch):
    yield lambda *names: load_without(names, monkeypatch)
    for name in [name for name in sys.modules if name.startswith("nbnorm.newer.")]:
        if not name.endswith(("._private", ".library")):
            del sys.modules[name]


@pytest.mark.parametrize("name", NAMES)
def test_this_torch_has_the_name(name):
    built_without = name.startswith("_C._cuda") and not torch.backends.cuda.is_built()
    if name != "compiler._is_exporting_flag" and not built_without:  # only old ones need the first
        assert reduce(getattr, name.split("."), torch) is not None


@pytest.mark.parametrize("names", [*([name] for name in NAMES), NAMES], ids=[*NAMES, "all"])
def test_results_stay_right(device, without, names):
    def blocks():
        torch.manual_seed(0)
        return without_names.convert(Block().to(device), fuse=True), Block().double()

    without_names = without(*names)
    (model, exact), x = blocks(), torch.randn(SHAPE, device=device)
    for _ in range(3):
        y, *_ = assert_same_step(model, exact, x)
    runs = not NO_PUBLIC_WAY.intersection(names)
    assert on_our_kernels(model.bn1(x)) == runs
    fuses = without_names.fusions(model) and HOOKS not in names
    assert on_our_kernels(y) == bool(runs and fuses)

    (model, exact), x = blocks(), x.double()
    model, exact = model.double().eval(), exact.to(device).eval()
    for use in (
        lambda model: checkpointed_gradients(model, x, False, OBSERVERS["dispatch mode"], [0]),
        lambda model: torch.vmap(lambda gain: model(x) * gain)(x[0, 0, 0]),
        lambda model: torch.func.jvp(model, (x,), (x,)),
        lambda model: torch.autograd.grad(
            model(leaf := x.clone().requires_grad_()).sgn().sum(), leaf
        ),
        lambda model: tangent(model, x),
    ):
        torch.testing.assert_close(use(model), use(exact))


def tangent(model, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


def test_the_public_tensor_guard(without):
    without("_C._dynamo.guards.TensorGuards")
    x = torch.ones(4, 4)
    fits = sys.modules["nbnorm.newer._private"].tensor_guard([x])
    assert fits(x * 2)
    with torch.inference_mode():
        others = [x.clone()]
    others += x.T, x[1:], x.double(), x.to_sparse(), x.to("meta"), x.clone().requires_grad_()
    assert not any(map(fits, [*others, x.numpy(), 1]))


def test_a_function_whose_node_class_is_hidden_keeps_its_backward():
    from nbnorm.torch._private import call_backward_directly

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    for function, direct in (Without(Double, [["_backward_cls"]]), False), (Double, True):
        call_backward_directly(function)
        y = Double.apply(x)
        assert (type(y.grad_fn).apply is Double.backward) == direct
        assert torch.autograd.grad(y, x)[0] == 2


def compiled_targets(package):
    torch.compiler.reset()
    layer, targets = package.convert(torch.nn.BatchNorm2d(6), keep_when_compiled=True), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_same_step(compiled, torch.nn.BatchNorm2d(6).double(), torch.randn(SHAPE))
    return [target for target in targets if "nbnorm" in target]


def test_kernels_are_kept_when_compiled_without_the_exporting_flag(without):
    package = without("compiler._is_exporting_flag")
    vars(sys.modules["nbnorm.newer._private"]).update(torch=torch)  # dynamo must know it
    # In older ones is_exporting() is true when compiling, so the layer steps aside.
    answer = torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")
    expected = [] if answer(torch.zeros(())) else ["nbnorm.norm", *["nbnorm.saved_sum"] * 3]
    assert [target.rpartition("_")[0] for target in compiled_targets(package)] == expected


def test_a_compiled_operators_name_changes_with_its_source(tmp_path):
    from nbnorm.torch.ops.library import digest

    (suffix,) = {target.rpartition("_")[2] for target in compiled_targets(ours)}
    folder = shutil.copytree(PRIVATE.with_name("ops"), tmp_path / "ops")
    assert digest(folder) in suffix
    with (folder / "layouts.py").open("a") as source:
        source.write("# edited\n")
    assert digest(folder) not in suffix


def test_a_patch_reaches_a_layer_that_is_kept_when_compiled(monkeypatch):
    torch.compiler.reset()
    layer = ours.convert(pair()[0], keep_when_compiled=True)
    monkeypatch.setattr(torch.nn.BatchNorm2d, "forward", lambda self, x: x * 0)
    assert not torch.compile(layer, backend="eager")(torch.randn(SHAPE)).any()


def names_in(path):
    """Attributes, imports and strings that begin with one underscore."""
    for node in ast.walk(ast.parse(path.read_text())):
        for field in ("attr", "module", "name", "value"):
            text = getattr(node, field, None)
            if isinstance(text, str) and not isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield from re.findall(r"(?:^|\.)(_[A-Za-z]\w*)", text)


def test_no_other_file_uses_a_private_name_of_torchs():
    layer = torch.nn.SyncBatchNorm(1)
    owners = [torch, torch.Tensor, torch.compiler, torch.autograd, torch.autograd.forward_ad]
    owners += [torch.utils, torch.cuda, layer, torch.nn.modules.module, torch.nn.modules.batchnorm]
    torchs = {name for owner in owners for name in dir(owner)}
    assert {"_C", "_modules", "_BatchNorm"} <= torchs & set(names_in(PRIVATE))
    for path in set(PRIVATE.parent.rglob("*.py")) - {PRIVATE}:
        its_own = [
            node.attr
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        ]
        its_own += re.findall(r"def (_\w+)", path.read_text())
        assert not torchs & set(names_in(path)) - set(its_own), path.name
