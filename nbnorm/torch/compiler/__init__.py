"""`torch.compile(model, backend="nbnorm")`: the norms on our kernels, the rest on Inductor's."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .._private import Inductor

__all__ = ["backend"]


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `backend="nbnorm"` names. `mode` and `options` are Inductor's."""
    from .rewrite import rewrite_once  # it imports SymPy, which eager models do without

    inductor = Inductor(mode, options, None)
    rewrite_once(graph)
    return inductor(graph, inputs)


def free_cuda_graphs() -> None:
    Inductor(None, {"triton.cudagraphs": True}, None).reset()


vars(backend)["reset"] = free_cuda_graphs  # `torch.compiler.reset` calls it
