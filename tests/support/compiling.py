"""The compile back end, less its slow parts. Import it only where torch is installed."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import fx, nn
from torch._inductor import compile_fx, virtualized
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nbnorm.torch.compiler import backend
from nbnorm.torch.compiler.rewrite import rewrite
from nbnorm.torch.ops.library import NORM

from .blocks import Block


class Traced:
    """The back end less Inductor's code generation, which takes seconds for each graph."""

    def __init__(self):
        self.fused, self.graphs = [], 0

    def __call__(self, graph, inputs):
        outcomes = rewrite(graph)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.fused += [(each.detail or "nothing") if each.ours else "left" for each in outcomes]
        self.graphs += 1
        return compiled


def with_exact_twin(model, device="cpu"):
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return copy.deepcopy(model).to(device), model.double()


def block_with(source):
    names = {"torch": torch, "F": F, "checkpoint": checkpoint}
    exec("def forward(self, x):\n " + source.replace("\n", "\n "), names)
    return type("Custom", (Block,), {"forward": names["forward"]})()


_COPY_ALL = torch.ops.aten._foreach_copy_.default


def _copy_all(tensors, *others):
    """Inductor's lowering of it returns the tensors."""
    _COPY_ALL(tensors, *others)
    return tensors


def _interpret(module, inputs, is_inference=False, **_):
    compile_fx.view_to_reshape(module)
    with virtualized.V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
        post_grad_passes(module, is_inference)
    for node in module.graph.find_nodes(op="call_function", target=_COPY_ALL):
        node.target = _copy_all
    module.recompile()
    return torch._functorch.aot_autograd.make_boxed_func(module.forward)


def without_code_generation(graph, inputs):
    """Our back end up to the last of Inductor's passes over the graph, in a tenth of the time."""
    with inductor_without_code_generation():
        return backend(graph, inputs)


@contextmanager
def inductor_without_code_generation():
    """Yields a list, which gets the number of our operators in each graph that reaches Inductor."""
    counts, real = [], compile_fx.compile_fx

    def counting(graph, inputs, **options):
        if "inner_compile" in options:  # it calls itself
            return real(graph, inputs, **options)
        graphs = (each.graph for each in graph.modules() if isinstance(each, fx.GraphModule))
        counts.append(sum(node.target is NORM for each in graphs for node in each.nodes))
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return real(graph, inputs, inner_compile=_interpret)

    with mock.patch.object(compile_fx, "compile_fx", counting):
        yield counts
