"""How launches follow one another. On cards that allow it, each may start before its turn."""

from .holes import await_previous, let_next_start


def take_turn() -> None:
    """Every block of a launch that can be a call's first must call this before it touches memory.

    A prefetch may come first, since the L2 cache is never stale.
    The call's later launches can then read its inputs at once, and need only `await_previous`
    before they touch what an earlier one writes.
    """
    await_previous()
    let_next_start()
