"""One call of a norm, as two records: its settings and its arrays."""

from typing import Any, NamedTuple


class Ranks(NamedTuple):
    """The processes that share a batch. It holds plain values, which a compiled graph can keep."""

    group_name: str  # of torch's process group
    size: int
    through_host: bool = False  # a compiled graph must gather on the CPU


class NormSpec(NamedTuple):
    """A call's settings, as the caller gave them. The planner checks them, and plans are cached
    under them. `nbnorm.batch_norm` and `group_norm` say what each means.
    """

    norm: str  # "batch", "group" or "instance"
    training: bool  # normalize by the input's statistics, and not by the running ones
    momentum: float | None
    eps: float
    activation: str | None = None
    negative_slope: float = 0.0
    num_groups: int | None = None  # of group norm
    stride: int | tuple[int, int] = 1  # of the depthwise convolution, if there are filters
    channel_axis: int | tuple[int, ...] = 1
    ddof: int = 0
    running_ddof: int = 1
    ranks: Ranks | None = None  # the processes that share the batch, if there are several


class Operands(NamedTuple):
    """A forward's arrays, with None for an absent one. C is the number of channels."""

    x: Any  # (N, C, ...)
    weight: Any  # (C,)
    bias: Any  # (C,)
    running_mean: Any = None  # (C,)
    running_var: Any = None  # (C,)
    residual: Any = None  # like x
    totals: Any = None  # (ranks * C * 4,): every rank's moments, if the norm is synchronised
    filters: Any = None  # (C, 1, K, K): of a depthwise convolution that follows
    num_batches_tracked: Any = None  # one int64
    out: Any = None  # like x
