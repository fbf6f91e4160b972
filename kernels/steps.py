"""The per-channel steps that a kernel can be built around; `channels` says what a step is."""

from typing import Any

from . import channels, step_channels, sync_channels
from .records import Moments, Sums

STEPS: dict[str, Any] = {
    step.__name__: step
    for step in (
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
}


def kernel_for(step: Any) -> str:
    """The kernel, of the GPU or the CPU, that runs `step`."""
    names = {Moments: "after_moments", Sums: "after_sums", None: "each_channel"}
    return f"per_channel.{names[step.__annotations__.get('total')]}"
