"""Runs one forward under Dynamo and our rewrite, to see what becomes of each layer when compiled.

Inductor is left out, since it would take minutes and change nothing for the norms. One graph may
serve many layers, so the layers are told apart while it runs: each first passes a tag to `enter`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .._private import PRE_HOOKS, forget_compiled_code
from ..classes import is_ours
from .dry_run import restoring


class Fate(NamedTuple):
    """What the rewrite did with the norm that a layer calls."""

    ours: bool = False
    detail: str = ""  # what it is fused with, or which layers are left to Inductor
    cure: str = ""
    kept: bool = False  # the layer puts our operator into the graph under any back end
    apart: str = ""  # why the depthwise convolution that follows it is not fused


NO_CALL = Fate()  # the layer ran, and no graph has one of torch's norms for it
BREAKS_THE_GRAPH = Fate(
    detail="torch's SyncBatchNorm breaks the graph", cure="first call nbnorm.torch.convert(model)"
)


def compiled_run(
    model: nn.Module, layers: Iterable[nn.Module], call: Callable[[Any], Any], joined: list[Any]
) -> dict[Any, Fate]:
    """For each of the layers that `call(model)` runs inside a graph.

    The `joined` layers run alone here. With other ranks, ours always put our operator in the graph.
    """
    from ..compiler.rewrite import rewrite  # it imports SymPy, which eager models do without

    tagged, fates, current = list(layers), dict[Any, Fate](), list[Any]()

    def enter(tag: Tensor) -> Tensor:
        if type(tag) is Tensor:  # and not the fake one with which it is traced
            current[:] = [layer := tagged[int(tag)]]
            fates.setdefault(layer, NO_CALL)
        return tag + 0

    def note(*fields: Any) -> None:
        if current and not fates[layer := current.pop()].ours:
            fates[layer] = Fate(*fields)

    def outside_a_graph() -> None:
        """Dynamo then compiles a forward of torch's own only because of our hook."""
        if current and type(current[0]).forward.__module__.startswith("torch."):
            current.clear()

    def hook(layer: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():
            enter(layer.nbnorm_tag)

    def backend(module: fx.GraphModule, _: Any) -> Any:
        verdicts, (*nodes, output) = rewrite(module), module.graph.nodes
        if [node.target for node in nodes if node.op != "placeholder"] == [enter]:
            with module.graph.inserting_before(output):
                module.graph.call_function(outside_a_graph)
            module.recompile()
        for node, *fields in verdicts:
            with node.graph.inserting_before(node):
                node.graph.call_function(note, tuple(fields))
        for graph in {verdict.node.graph for verdict in verdicts}:
            graph.owning_module.recompile()
        return module

    torch.compiler.allow_in_graph(enter)
    try:
        with restoring(model), torch.compiler.set_stance(force_backend=backend):
            for index, layer in enumerate(tagged):
                layer.nbnorm_tag = torch.tensor(index, device="cpu")
                getattr(layer, PRE_HOOKS)[-1] = hook  # one key, so that like layers share a graph
            for layer in joined:
                layer.keep_when_compiled = True
            torch.compile(call, backend=backend)(model)
    finally:
        forget_compiled_code()  # or Dynamo would take the next batch's other size for a dynamic one
    return fates | {layer: BREAKS_THE_GRAPH for layer in joined if not is_ours(layer)}
