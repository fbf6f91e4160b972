"""`patch_inductor`: our rewrite in front of Inductor's entry point.

Inductor's own hook for such a pass is a setting of one thread, which a user's pass would replace,
and it runs after the cache has been consulted. From in front, the cache sees the rewritten graph,
whose operators' names have a digest of their source.
"""

import threading
from functools import wraps
from typing import Any

from .._private import ENTRY_POINT, forget_compiled_code, in_ahead_of_time_compile, inductor_module

_LOCK = threading.Lock()
_PATCHES: list["Patch"] = []  # those that have not been undone


class Patch:
    """What `patch_inductor` returns. Inductor is patched until every one has been undone."""

    def undo(self) -> None:
        with _LOCK:
            if self in _PATCHES:
                _PATCHES.remove(self)
                if not _PATCHES:
                    _uninstall()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_inductor() -> Patch:
    """From now on Inductor does what `backend="nbnorm"` does, in every thread of this process.

    It is for trainers that do not let you name a back end. The result has an `undo` method, and is
    a context manager. Patching and undoing both make compiled models compile again.

    Example:
        >>> with patch_inductor():
        ...     is_patched()
        True
    """
    with _LOCK:
        if not _PATCHES:
            _install()
        _PATCHES.append(patch := Patch())
    return patch


def is_patched() -> bool:
    return bool(_PATCHES)


def _install() -> None:
    from .rewrite import rewrite_once  # it imports SymPy, which eager models do without

    original = getattr(inductor_module(), ENTRY_POINT)

    @wraps(original)
    def with_nbnorm(model_: Any, *args: Any, **kwargs: Any) -> Any:
        # An exported program runs without Python, and so without our kernels.
        if _PATCHES and not in_ahead_of_time_compile():
            rewrite_once(model_)
        return original(model_, *args, **kwargs)

    vars(with_nbnorm)["before_nbnorm"] = with_nbnorm, original
    setattr(inductor_module(), ENTRY_POINT, with_nbnorm)
    forget_compiled_code()


def _uninstall() -> None:
    """If someone has wrapped ours in turn, it stays, and does nothing."""
    current = getattr(inductor_module(), ENTRY_POINT)
    ours, original = getattr(current, "before_nbnorm", (None, None))
    if current is ours:
        setattr(inductor_module(), ENTRY_POINT, original)
    forget_compiled_code()
