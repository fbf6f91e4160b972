"""The per-channel steps that a kernel can be built around; `channels` says what a step is."""

from typing import Any

from . import channels, step_channels, sync_channels
from .records import Moments, Sums

STEPS = (
    channels.train,
    channels.infer,
    channels.differentiate,
    channels.differentiate_frozen,
    channels.differentiate_frozen_fused,
    channels.count_batch,
    step_channels.scaled_mean,
    step_channels.scaled_products,
    step_channels.variance_about,
    step_channels.rounded_mean,
    step_channels.affine_map,
    step_channels.delta_map,
    sync_channels.share_moments,
    sync_channels.train_jointly,
    sync_channels.share_sums,
    sync_channels.differentiate_jointly,
)


def kernel_for(step: Any, kernels: Any) -> Any:
    """Which kernel of the GPU's or the CPU's module runs `step`: its `total` tells."""
    by_total = {Moments: kernels.after_moments, Sums: kernels.after_sums}
    return by_total.get(step.__annotations__.get("total"), kernels.each_channel)
