"""Keeps a fork from landing inside an import of Numba or a compilation.

The child would inherit their locks without the thread that holds them, and wait for ever.
"""

# Its own hook must be older than ours, so that it runs later: Numba logs while it compiles.
import logging  # noqa: F401
import os
from threading import RLock

FORKS_WAIT = RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=FORKS_WAIT.acquire,
        after_in_parent=FORKS_WAIT.release,
        after_in_child=FORKS_WAIT.release,
    )
