"""The batch norm layers of two real networks, as (channels, height and width): how many."""

RESNET50 = {  # at 224 x 224
    (64, 112): 1,
    (64, 56): 6,
    (256, 56): 4,
    (128, 56): 1,
    (128, 28): 7,
    (512, 28): 5,
    (256, 28): 1,
    (256, 14): 11,
    (1024, 14): 7,
    (512, 14): 1,
    (512, 7): 5,
    (2048, 7): 4,
}

# One layer for each resolution of YOLO's Darknet backbone, at 416 x 416.
YOLO = {(32, 416): 1, (64, 208): 1, (128, 104): 1, (256, 52): 1, (512, 26): 1, (1024, 13): 1}


def shapes(network: dict[tuple[int, int], int], batch: int) -> dict[tuple[int, ...], int]:
    return {(batch, channels, side, side): count for (channels, side), count in network.items()}
