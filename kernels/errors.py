"""The one error of our own; bad arguments raise ValueError or TypeError."""


class BackendError(RuntimeError):
    """A back end is missing or cannot take the problem. Nothing has been written."""
