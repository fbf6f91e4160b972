"""How launches follow one another. On cards that allow it, each may start before its turn.

So every block calls `await_previous`, or `take_turn`, before it touches memory. A prefetch may come
first, since the L2 cache is never stale.
"""

from .intrinsics import await_previous, let_next_start


def take_turn() -> None:
    """Wait, and then let the next launch take what room there is on the card."""
    await_previous()
    let_next_start()
