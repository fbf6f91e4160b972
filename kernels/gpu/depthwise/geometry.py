"""The convolution's shape: the constants that a variant's `Stencil` fixes, and the arguments."""

from typing import NamedTuple

from ...jit.specialize import constant

SIZE = constant("SIZE")  # a filter's side
STRIDE = constant("STRIDE")
PAD = constant("PAD")
# The pixels of x from STRIDE * i to the next multiple meet those of y from i - BEFORE to i + AFTER.
BEFORE = constant("BEFORE")
AFTER = constant("AFTER")
WINDOW = constant("WINDOW")  # BEFORE + 1 + AFTER
Y_COLUMNS = constant("Y_COLUMNS")  # in a thread's strip
X_COLUMNS = constant("X_COLUMNS")  # STRIDE * Y_COLUMNS
# The same with the halo: the neighbours' columns that the strip's own meet in the other tensor.
Y_REACH = constant("Y_REACH")
X_REACH = constant("X_REACH")
X_PIXELS = constant("X_PIXELS")  # STRIDE * X_COLUMNS
X_PIXELS_IN_REACH = constant("X_PIXELS_IN_REACH")  # STRIDE * X_REACH


class Images(NamedTuple):
    """A tensor's (samples, height, width, channels)."""

    height: int
    width: int
    padded_height: int  # with the empty rows between two samples
    pixel_bytes: int
    row_bytes: int


class Walk(NamedTuple):
    """How threads share x and y: see walk.py."""

    x: Images
    y: Images
    channels: int
    lanes: int  # vectors in a pixel
    strips: int  # side by side in a row
    parts: int  # strips in all the bands
    steps: int  # in the whole batch
    band_steps: int
