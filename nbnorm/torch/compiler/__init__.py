"""`torch.compile(model, backend="nbnorm")`: the norms on our kernels, the rest on Inductor's."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .._private import Inductor
from .rewrite import rewrite

__all__ = ["backend"]

_LOG = logging.getLogger("nbnorm.torch")


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `backend="nbnorm"` names. `mode` and `options` are Inductor's."""
    inductor = Inductor(mode, options, None)
    for outcome, count in rewrite(graph).items():
        _LOG.info("norms in a compiled graph: %d %s", count, outcome)
    return inductor(graph, inputs)


# `torch.compiler.reset` calls it, and it frees any CUDA graphs.
vars(backend)["reset"] = lambda: Inductor(None, {"triton.cudagraphs": True}, None).reset()
