"""The layers of two real networks."""

from collections import Counter
from typing import NamedTuple


class Convolution(NamedTuple):
    channels: int
    side: int
    filters: int
    kernel: int
    stride: int


def resnet50_convolutions() -> Counter[Convolution]:
    """Its 53 convolutions at 224 x 224, with the stride on the 3 x 3 ones, as in torchvision."""
    layers, channels, side = [Convolution(3, 224, 64, 7, 2)], 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            layers += [
                Convolution(channels, side, width, 1, 1),
                Convolution(width, side, width, 3, stride),
                Convolution(width, side // stride, 4 * width, 1, 1),
            ]
            if block == 0:
                layers.append(Convolution(channels, side, 4 * width, 1, stride))
            channels, side = 4 * width, side // stride
    return Counter(layers)


# Batch norm layers, as (channels, height and width): how many. One follows each convolution.
RESNET50 = Counter(
    (layer.filters, layer.side // layer.stride) for layer in resnet50_convolutions().elements()
)
# One layer for each resolution of YOLO's Darknet backbone, at 416 x 416.
YOLO = {(32, 416): 1, (64, 208): 1, (128, 104): 1, (256, 52): 1, (512, 26): 1, (1024, 13): 1}


def shapes(network: dict[tuple[int, int], int], batch: int) -> dict[tuple[int, ...], int]:
    return {(batch, channels, side, side): count for (channels, side), count in network.items()}
