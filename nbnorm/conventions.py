"""What the frameworks' batch norms differ in, as data."""

from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True, kw_only=True)
class Convention:
    """The defaults of a `BatchNorm`. The first four are `batch_norm`'s keywords."""

    eps: float = 1e-5
    momentum: float | None = 0.1  # the weight of the new batch, whatever the framework calls it
    ddof: int = 0
    running_ddof: int = 1
    initial_variance: float = 1.0
    least_eps: float = 0.0


CONVENTIONS = MappingProxyType(
    {
        "pytorch": Convention(),
        "darknet": Convention(momentum=0.01, ddof=1, initial_variance=0.0),
        "theano": Convention(eps=1e-4, least_eps=1e-5),
        "chainer": Convention(eps=2e-5),  # its decay of 0.9 weights the old value
        "onnx": Convention(running_ddof=0),  # and so does its momentum of 0.9
    }
)


def convention_of(choice: str | Convention) -> Convention:
    if isinstance(choice, Convention):
        return choice
    if isinstance(choice, str) and choice in CONVENTIONS:
        return CONVENTIONS[choice]
    kind = ValueError if isinstance(choice, str) else TypeError
    names = ", ".join(map(repr, CONVENTIONS))
    raise kind(f"convention must be {names} or an nbnorm.Convention, got {choice!r}")
