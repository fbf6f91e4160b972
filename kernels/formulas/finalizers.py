"""Every finalizer that a kernel can be built around; `batch_norm` says what one is."""

from typing import Any

from . import batch_norm, darknet, group_norm, sync
from .structs import Moments, Sums

FINALIZERS = (
    batch_norm.train,
    batch_norm.infer,
    batch_norm.differentiate,
    batch_norm.differentiate_frozen,
    batch_norm.differentiate_frozen_fused,
    batch_norm.count_batch,
    darknet.scaled_mean,
    darknet.scaled_products,
    darknet.variance_about,
    darknet.rounded_mean,
    darknet.affine_map,
    darknet.delta_map,
    sync.share_moments,
    sync.train_jointly,
    sync.share_sums,
    sync.differentiate_jointly,
    group_norm.train_group,
    group_norm.train_instance,
    group_norm.track_instances,
    group_norm.recall_instance,
    group_norm.weigh_instance,
    group_norm.differentiate_group,
    group_norm.differentiate_instance,
    group_norm.sum_over_samples,
)


def kernel_for(finalizer: Any, kernels: Any) -> Any:
    """Which kernel of the GPU's or the CPU's module runs `finalizer`: its `total` tells."""
    by_total = {Moments: kernels.after_moments, Sums: kernels.after_sums}
    return by_total.get(finalizer.__annotations__.get("total"), kernels.each_channel)
