"""What all our layers share: a forward that runs our kernels, or else steps aside for torch's."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from .dispatch import torch_is_watching, warn_of_refusal


class StandIn(nn.Module):  # type: ignore[misc]
    """Goes before a class of torch's among the bases."""

    NORM: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tensor and not kwargs:  # the same, but faster
            return super().__call__(args[0])
        # torch.fx keeps only torch's own layers whole. Traced through, this one would have its
        # mode fixed and its hooks run twice.
        x = args[0] if args else kwargs.get("input")
        if isinstance(x, Proxy):
            return _record_call(x.tracer, self, args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        if torch_is_watching():
            other = self._compiled_forward if is_compiling() else self._on_torchs_kernels
            return other(input)
        try:
            y = self._on_our_kernels(input)
        except (TypeError, ValueError) as error:  # nothing is written yet; torch words the error
            refusal = str(error)
        else:
            return self._on_torchs_kernels(input) if y is None else y
        y = self._on_torchs_kernels(input)
        warn_of_refusal(self.NORM, refusal)
        return y

    def _on_our_kernels(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.0,
    ) -> Tensor | None:
        """None if the call is one for torch. Call it only if not `torch_is_watching()`."""
        raise NotImplementedError

    def _on_torchs_kernels(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _compiled_forward(self, x: Tensor) -> Tensor:
        return self._on_torchs_kernels(x)

    def _torchs_forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def _record_call(tracer: Any, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    def whole(*args: Any, **kwargs: Any) -> Any:
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), args, kwargs)

    return tracer.call_module(layer, whole, args, kwargs)  # where tracers note whose node it is
