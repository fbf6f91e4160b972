"""Cases whose tensors are slices of wider tensors' channels."""

from dataclasses import replace

from nbnorm.testing.problem import some_channels

LAYOUT_NAMES = {"nchw": "channels_first", "nhwc": "channels_last"}
OTHER_CHANNELS = {"x": 8, "dy": 24, "residual": 16}  # so that each has gaps of its own


def sliced(case, layout, names=tuple(OTHER_CHANNELS)):
    slices = {
        name: some_channels(values, LAYOUT_NAMES[layout], 1, OTHER_CHANNELS[name])
        for name in names
        if (values := getattr(case, name)) is not None
    }
    return replace(case, **slices)
