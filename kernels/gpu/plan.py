"""Chooses kernels and grids: pure functions of a shape and the device's properties."""

from math import gcd

from ..passes import Terms
from .block.geometry import COLUMN_THREADS, VECTOR_BYTES, Planes, SmallGroups
from .block.intrinsics import WARP
from .nchw import multipass as nchw_multipass
from .nchw import persistent as nchw_persistent
from .nchw import small_groups
from .nchw.plan import plan_nchw_pass, plan_nchw_persistent, plan_small_groups
from .nhwc import multipass as nhwc_multipass
from .nhwc import persistent as nhwc_persistent
from .nhwc.plan import plan_nhwc_pass, plan_nhwc_persistent
from .per_channel import finalize
from .policy import DeviceProps, Family, KernelPlan, Policy, ProblemShape, ceil_div

FINALIZE_THREADS = 128
SMALL_PLANE = 64  # bytes: shorter runs waste most of each DRAM burst
SMALL_GROUPS_PLANE = 64  # values: up to so many, a plane does not repay threads of its own
SMALL_RAGGED_PLANE = 512  # bytes: the narrow stores at the ends of planes would set the pace


def plan_persistent(
    name: str, shape: ProblemShape, props: DeviceProps, policy: Policy
) -> KernelPlan | None:
    """The launch that is all of "forward" or "backward" in training, if there is one."""
    family, planned = _family(shape, policy), None
    if family == "nchw_small_groups":
        planned = plan_small_groups(getattr(small_groups, name), shape, props, policy)
        family = family if planned else "nchw_persistent"  # which takes groups of any size
    if family == "nchw_persistent":
        planned = plan_nchw_persistent(getattr(nchw_persistent, name), shape, props, policy)
    elif family == "nhwc_persistent":
        planned = plan_nhwc_persistent(getattr(nhwc_persistent, name), shape, props, policy)
    return planned if planned and (props.cooperative or not planned.records) else None


def plan_pass(name: str, shape: ProblemShape, props: DeviceProps, policy: Policy) -> KernelPlan:
    """One of the four passes, which take every shape below the limits of size."""
    kernel = getattr(nchw_multipass, name)
    if _walks_columns(kernel.reduces is not None, shape, policy):
        return plan_nhwc_pass(getattr(nhwc_multipass, name), shape, props, policy)
    return plan_nchw_pass(kernel, shape, props, policy)


def terms_left(planned: KernelPlan | None, samples: int) -> Terms:
    """Of dweight and dbias, by a persistent backward or else by the passes."""
    geometry = planned and planned.geometry
    if isinstance(geometry, SmallGroups):
        return Terms(geometry.parts, run=geometry.inner)
    return Terms(samples * (ceil_div(geometry.lanes, WARP) if isinstance(geometry, Planes) else 1))


def plan_finalize(parts: int, channels: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block that merge `parts` records for each channel."""
    height = min(ceil_div(max(parts, 1), finalize.after_moments.vectors), COLUMN_THREADS)
    # A small block fits beside those of the pass before it, and is ready when they end.
    side_by_side = min(max(FINALIZE_THREADS // height, 1), channels)
    return (ceil_div(channels, side_by_side), 1), (side_by_side, height)


def _walks_columns(reduces: bool, shape: ProblemShape, policy: Policy) -> bool:
    # With nothing to reduce, walking down columns is 5% faster on an H100, given enough rows.
    tall = policy.family is None and shape.outer >= 32 and shape.size // shape.outer < 2**27
    return _family(shape, policy) in ("nhwc_persistent", "nhwc_multipass") or (tall and not reduces)


def _family(shape: ProblemShape, policy: Policy) -> Family:
    if shape.grouped:  # planes are contiguous or else rows, so a policy only chooses the waiting
        waits = policy.family is None or not policy.family.endswith("multipass")
        small = policy.family is None and shape.inner <= SMALL_GROUPS_PLANE
        if shape.outer == 1 and (small or policy.family == "nchw_small_groups"):
            return "nchw_small_groups"
        if shape.outer == 1:
            return "nchw_persistent" if waits else "nchw_multipass"
        return "nhwc_persistent" if waits else "nhwc_multipass"
    if policy.family is not None:
        return policy.family
    plane = shape.inner * shape.dtype.itemsize
    small = plane <= (SMALL_RAGGED_PLANE if plane % VECTOR_BYTES else SMALL_PLANE)
    # Each column leaves a record, so there must be rows enough; odd samples share a row.
    samples_in_row = shape.width // gcd(shape.channels * shape.inner, shape.width)
    tall = shape.outer >= (16 if samples_in_row == 1 else 64 * samples_in_row)
    return "nhwc_persistent" if shape.inner == 1 or (small and tall) else "nchw_persistent"
