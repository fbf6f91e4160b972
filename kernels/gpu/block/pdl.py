"""Programmatic dependent launch: from sm_90 on, a kernel may start before the one ahead ends.

So every block calls `pdl_wait`, or `pdl_wait_then_release`, before it touches memory. A prefetch
may come first, since the L2 cache is never stale.
"""

from .intrinsics import pdl_launch_dependents, pdl_wait


def pdl_wait_then_release() -> None:
    """Wait for the kernel ahead, and then let the next one start on what room the GPU has left."""
    pdl_wait()
    pdl_launch_dependents()
