"""Batch norm by cuDNN's graph API, on addresses, behind the calls that `binding` has."""

import sys
from ctypes import addressof, c_float

from ...kernels.dtypes import BYTE
from ...kernels.tensor.array import Array
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import ReductionView, row_major
from ..graph.autotune import execute
from ..graph.engines import Addresses, Rules
from .binding import ADD_RELU, GRAPH, PLAIN, four_axes
from .operations import Direction, Id, NormComputation

# The heuristic's first choice: timing the engines would update the running statistics each time.
RULES = Rules(autotune=False, deterministic=False, tensor_cores=True, workspace_limit=sys.maxsize)


class GraphNormalization:
    """One norm, ready to be called on the call's stream. cuDNN compiles on the first call."""

    def __init__(self, ctx: ExecutionContext, view: ReductionView, fused: int = PLAIN) -> None:
        self._ctx, self._view, self._fused = ctx, view, fused

    def train(
        self,
        x: int,
        y: int,
        affine: tuple[int, int],
        momentum: float,
        running: tuple[int, int],
        eps: float,
        saved: tuple[int, int],
        residual: int = 0,
    ) -> Array | None:
        """Returns the mask, a bit for each element, if `backward` needs one."""
        addresses, mask = _common(x, affine, saved) | {Id.Y: y}, None
        scalars, tracks = {Id.EPS: c_float(eps)}, all(running)
        if tracks:
            scalars[Id.MOMENTUM] = c_float(momentum)
            addresses[Id.OLD_MEAN], addresses[Id.OLD_VAR] = running
            addresses[Id.NEW_MEAN], addresses[Id.NEW_VAR] = running
        stated = computation(self._view, "forward", self._fused, tracks)
        if self._fused == ADD_RELU:
            addresses[Id.RESIDUAL] = residual
        if stated.masked:
            mask = self._ctx.temporary(row_major((-(-self._view.working.size // 8),), BYTE))
            scalars[Id.ZERO] = c_float(0)
            addresses[Id.MASK] = mask.address
        addresses |= {identifier: addressof(value) for identifier, value in scalars.items()}
        self._launch(stated, addresses)
        return mask

    def backward(
        self,
        x: int,
        dy: int,
        dx: int,
        affine: tuple[int, int],
        gradients: tuple[int, int],
        eps: float,
        saved: tuple[int, int],
        reserve: Array | None,
        y: int = 0,
        dresidual: int = 0,
    ) -> None:
        """`reserve` is the mask. It reads neither eps nor y."""
        addresses = _common(x, affine, saved) | {Id.DY: dy, Id.DX: dx}
        addresses[Id.DWEIGHT], addresses[Id.DBIAS] = gradients
        stated = computation(self._view, "backward", self._fused)
        if self._fused == PLAIN or stated.masked:
            del addresses[Id.BIAS]
        if stated.masked and reserve is not None:
            addresses[Id.MASK] = reserve.address
        if self._fused == ADD_RELU:
            addresses[Id.DRESIDUAL] = dresidual
        self._launch(stated, addresses)

    def _launch(self, computation: NormComputation, addresses: Addresses) -> None:
        execute(self._ctx, computation, RULES, addresses)


def computation(
    view: ReductionView, direction: Direction, fused: int = PLAIN, tracks: bool = False
) -> NormComputation:
    return NormComputation(direction, *four_axes(view, GRAPH), view.working.dtype, fused, tracks)


def _common(x: int, affine: tuple[int, int], statistics: tuple[int, int]) -> dict[int, int]:
    identifiers = Id.X, Id.WEIGHT, Id.BIAS, Id.MEAN, Id.INVSTD
    return dict(zip(identifiers, (x, *affine, *statistics), strict=True))
