"""Forced plans, with which small inputs reach every GPU kernel."""

from nbnorm.kernels.gpu.policy import Policy

PASS_NAMES = ["moments", "gradient_sums", "normalize", "input_gradient"]
FORCED = Policy(threads=32, blocks=4)  # so that the simulator's small inputs take several blocks

NCHW_GROUPS = Policy("nchw_persistent", threads=32, blocks=16)
NHWC_GROUPS = Policy("nhwc_persistent", threads=16, tile_vectors=2, tiles=2, cached=1)
PLANS = {  # by the family and access that it must reach: policy, shape and layout
    "nchw_persistent vector, one block": (
        Policy("nchw_persistent", blocks=2),
        (5, 3, 8, 8),
        "nchw",
    ),
    "nchw_persistent vector, groups": (NCHW_GROUPS, (33, 5, 16, 16), "nchw"),
    "nchw_persistent ragged, groups": (NCHW_GROUPS, (157, 5, 7, 7), "nchw"),
    "nchw_persistent ragged, tiny planes": (NCHW_GROUPS, (9, 5, 3), "nchw"),
    "nchw_multipass vector": (
        Policy("nchw_multipass", threads=64, blocks=4),
        (21, 2, 16, 16),
        "nchw",
    ),
    "nchw_multipass ragged": (
        Policy("nchw_multipass", threads=32, blocks=2),
        (9, 5, 13, 13),
        "nchw",
    ),
    "nchw_multipass scalar": (
        Policy("nchw_multipass", scalar=True, threads=32, blocks=6),
        (7, 3, 9, 9),
        "nchw",
    ),
    "nhwc_multipass vector": (
        Policy("nhwc_multipass", threads=32, blocks=6, tile_vectors=2),
        (7, 24, 7, 7),
        "nhwc",
    ),
    "nhwc_multipass ragged, odd": (Policy(threads=30, blocks=3), (13, 3, 11, 13), "nhwc"),
    "nhwc_multipass ragged, one short row": (Policy(), (3, 5), "nchw"),
    "nhwc_multipass ragged, planes": (
        Policy("nhwc_multipass", blocks=4, threads=32),
        (67, 5, 3),
        "nchw",
    ),
    "nhwc_persistent vector, one block": (Policy("nhwc_persistent"), (5, 16), "nchw"),
    "nhwc_persistent vector, groups": (NHWC_GROUPS, (12, 40, 7, 7), "nhwc"),
    "nhwc_persistent vector, odd groups": (NHWC_GROUPS, (16, 3, 13, 13), "nhwc"),
    "nhwc_persistent vector, groups on planes": (NHWC_GROUPS, (100, 16, 3), "nchw"),
    "nhwc_multipass scalar": (
        Policy(scalar=True, threads=32, tile_vectors=4),
        (11, 7, 3, 3),
        "nhwc",
    ),
}

# For group and instance norm.
PLANES = Policy("nchw_persistent", blocks=2)
PIECES = Policy("nchw_persistent", threads=32, blocks=48)
SMALL = Policy("nchw_small_groups", threads=32, blocks=2)
ROWS = Policy("nhwc_persistent", threads=48, tile_vectors=2, tiles=2, cached=1)
ODD_ROWS = Policy("nhwc_persistent", threads=12, blocks=4, tiles=2, cached=1)
PASSES = Policy("nchw_multipass", threads=32, blocks=6)
SCALAR = Policy(scalar=True, threads=32)
GROUP_PLANS = {  # by the family and access that it must reach: policy, shape, groups and layout
    "nchw_persistent vector, planes share a warp": (PLANES, (3, 20, 8, 8), 2, "nchw"),
    "nchw_persistent vector, exchanges": (PIECES, (2, 6, 40, 56), 2, "nchw"),
    "nchw_persistent vector, instances": (Policy(blocks=4), (3, 3, 16, 16), 3, "nchw"),
    "nchw_persistent ragged, exchanges": (PIECES, (3, 90, 7, 7), 2, "nchw"),
    "nchw_persistent ragged, rank 2": (Policy(), (5, 30), 3, "nchw"),
    "nchw_persistent ragged, instances share a block": (PLANES, (7, 3, 3, 3), 3, "nchw"),
    "nchw_persistent vector, groups share a block": (PLANES, (7, 9, 4, 4), 3, "nchw"),
    "nchw_persistent ragged, one channel": (Policy(), (3, 1, 9, 9), 1, "nhwc"),
    "nchw_small_groups vector, a matrix": (Policy(), (11, 72), 3, "nchw"),
    "nchw_small_groups vector, several tiles": (SMALL, (45, 40, 2), 2, "nchw"),
    "nchw_small_groups vector, instances": (SMALL, (7, 5, 2, 4), 5, "nchw"),
    "nchw_small_groups vector, a block for each": (SMALL, (5, 16, 7, 7), 2, "nchw"),
    "nchw_multipass vector": (PASSES, (2, 6, 24, 24), 2, "nchw"),
    "nchw_multipass ragged": (PASSES, (3, 20, 5, 5), 1, "nchw"),
    "nchw_multipass scalar": (SCALAR, (2, 3, 5, 5), 3, "nchw"),
    "nhwc_persistent vector, instances": (Policy(threads=32), (7, 16, 3, 3), 16, "nhwc"),
    "nhwc_persistent vector, exchanges": (ROWS, (2, 48, 15, 15), 8, "nhwc"),
    "nhwc_persistent vector, a short last tile": (ROWS, (2, 40, 3, 3), 10, "nhwc"),
    "nhwc_persistent vector, odd rows": (Policy(), (3, 6, 4, 9), 2, "nhwc"),
    "nhwc_persistent ragged, samples share rows": (
        Policy("nhwc_persistent"),
        (8, 9, 3, 5),
        3,
        "nhwc",
    ),
    "nhwc_persistent ragged, exchanges": (ODD_ROWS, (8, 3, 31, 31), 3, "nhwc"),
    "nhwc_persistent ragged, samples shorter than a row": (Policy(), (8, 3, 1, 3), 1, "nhwc"),
    "nhwc_multipass vector": (PASSES, (3, 24, 7, 7), 4, "nhwc"),
    "nhwc_multipass vector, a wide group": (Policy(), (2, 264, 2, 1), 1, "nhwc"),
    "nhwc_multipass scalar, odd samples": (Policy(threads=32), (3, 9, 5, 7), 3, "nhwc"),
}

# For slices of a wider tensor's channels, whose rows are whole vectors. Batch norm has no groups.
SLICE_PLANS = {
    "nchw_persistent vector, one block": (PLANES, (5, 3, 8, 8), None, "nchw"),
    "nchw_persistent vector, exchanges": (PIECES, (17, 3, 16, 16), None, "nchw"),
    "nchw_persistent ragged, one block": (PLANES, (3, 8, 5, 5), None, "nchw"),
    "nchw_persistent ragged, exchanges": (NCHW_GROUPS, (59, 8, 7, 7), None, "nchw"),
    "nchw_persistent vector, groups": (PLANES, (3, 20, 8, 8), 2, "nchw"),
    "nchw_persistent vector, groups exchange": (PIECES, (2, 6, 24, 32), 2, "nchw"),
    "nchw_persistent ragged, groups share a block": (PLANES, (7, 8, 3, 3), 8, "nchw"),
    "nchw_small_groups vector": (SMALL, (9, 16, 3, 3), 2, "nchw"),
    "nchw_multipass vector": (PASSES, (9, 2, 16, 16), None, "nchw"),
    "nchw_multipass ragged": (PASSES, (9, 8, 5, 5), None, "nchw"),
    "nchw_multipass ragged, groups": (PASSES, (3, 16, 5, 5), 2, "nchw"),
    "nchw_multipass scalar, groups": (SCALAR, (3, 8, 3, 3), 4, "nchw"),
    "nhwc_persistent vector, exchanges": (NHWC_GROUPS, (7, 24, 7, 7), None, "nhwc"),
    "nhwc_persistent vector, planes": (NHWC_GROUPS, (50, 16, 3), None, "nchw"),
    "nhwc_persistent vector, groups exchange": (ROWS, (2, 48, 11, 11), 8, "nhwc"),
    "nhwc_multipass vector": (Policy("nhwc_multipass", threads=32), (7, 24, 5, 5), None, "nhwc"),
    "nhwc_multipass vector, groups": (PASSES, (3, 24, 7, 7), 4, "nhwc"),
    "nhwc_multipass scalar": (SCALAR, (5, 8, 3, 3), None, "nhwc"),
}
