"""Our own errors. Bad arguments raise ValueError or TypeError."""


class BackendError(RuntimeError):
    """A back end is missing or cannot take the problem. Nothing has been written."""


class LaunchTooLarge(RuntimeError):
    """A cooperative launch may not fit, in a green context or under MPS. Nothing was written."""
