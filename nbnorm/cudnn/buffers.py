"""Device memory as cuDNN needs it: dense, in a given order, and aligned."""

from __future__ import annotations

from ..kernels.tensor.array import Array, import_cupy
from ..kernels.tensor.context import Place
from ..kernels.tensor.layout import Form, laid_out_alike

ALIGNMENT = 16


def usable(array: Array, form: Form) -> bool:
    return array.address % ALIGNMENT == 0 and laid_out_alike(array.form, form)


def readable(place: Place, array: Array, form: Form) -> Array:
    """The array itself if cuDNN can read it as `form`, or else a copy."""
    if usable(array, form):
        return array
    stand_in = place.temporary(form)
    place.copy(stand_in, array)
    return stand_in


def zeroed(place: Place, array: Array) -> Array:
    """Clear a dense array, in the place's stream."""
    import_cupy().cuda.runtime.memsetAsync(array.address, 0, array.form.span[1], place.stream.ptr)
    return array
