"""Small calls that between them launch every GPU kernel, with ragged and unaligned shapes."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import nbnorm
from nbnorm.kernels import convolution
from nbnorm.kernels.formulas.activations import NAMES
from nbnorm.kernels.gpu.policy import AUTOMATIC, Policy
from nbnorm.testing.arrays.transfer import LAYOUTS, to_host
from nbnorm.testing.oracle.cases import Case
from nbnorm.testing.plain.formulas import SIGNATURES, TENSORS, bound_for

from ..simulator import standing_in
from ..support import assert_within_tolerance, unaligned, varied
from ..support.darknet_calls import argument_names, arguments, written_by
from ..support.plans import FORCED, GROUP_PLANS, NCHW_GROUPS, NHWC_GROUPS, PLANS, SLICE_PLANS
from ..support.slices import sliced
from ..support.sync_cases import assert_make_up_the_whole, joint_backward, joint_forward

# Races need several warps in a block. Groups stay small, since instrumented blocks need more room.
FULL_BLOCKS = {
    "nchw_persistent vector, full block": (Policy(blocks=2), (13, 3, 24, 24), "nchw"),
    "nchw_persistent ragged, full block": (
        Policy("nchw_persistent", blocks=2),
        (43, 3, 13, 13),
        "nchw",
    ),
    "nchw_persistent ragged, full groups": (
        Policy("nchw_persistent", blocks=24),
        (67, 3, 23, 23),
        "nchw",
    ),
    "nchw_multipass ragged, full blocks": (Policy("nchw_multipass"), (33, 3, 23, 23), "nchw"),
    "nhwc_multipass ragged, full blocks": (AUTOMATIC, (31, 5, 13, 13), "nhwc"),
    "nhwc_multipass vector, many parts": (Policy("nhwc_multipass"), (40, 21, 7, 7), "nchw"),
    "nhwc_persistent vector, full groups": (
        Policy("nhwc_persistent", blocks=3, tiles=1),
        (17, 40, 13, 13),
        "nhwc",
    ),
    "nhwc_persistent vector, groups in two levels": (
        Policy("nhwc_persistent", threads=8, blocks=17, tile_vectors=2, tiles=1),
        (17, 12, 4, 5),
        "nhwc",
    ),
}
FULL_GROUP_BLOCKS = {
    "nchw_persistent vector, full block": (Policy(blocks=2), (2, 12, 32, 32), 2, "nchw"),
    "nchw_small_groups vector, full block": (Policy(blocks=2), (9, 32, 7, 7), 2, "nchw"),
    "nhwc_persistent vector, full blocks exchange": (
        Policy("nhwc_persistent", blocks=4, tiles=2),
        (2, 40, 24, 24),
        4,
        "nhwc",
    ),
}
FUSIONS = {
    "plain": {},
    "mish": {"activation": "mish"},
    "add relu": {"activation": "relu", "residual": True},
}
# Only the persistent kernels have a variant for each kind of activation.
OTHER_KINDS = {name: {"activation": name} for name in NAMES if name not in ("mish", "leaky_relu")}
BY_KIND = "(persistent|small_groups) vector"  # for groups, only these do
STENCILS = list(product(convolution.SIZES, convolution.STRIDES))
IMAGES = (5, 6, 7, 13), (5, 6, 6, 3), (3, 3, 7, 11)  # wide strips, narrow ones, and odd channels
STEP_INPUTS = {
    "ragged": ((9, 5, 13, 13), LAYOUTS["nchw"]),
    "channels-last": ((13, 3, 11, 13), LAYOUTS["nhwc"]),
    "unaligned": ((7, 3, 9, 9), unaligned),
}


class Trial(NamedTuple):
    """`run` takes a `Runner` whose back end has the policy, and returns a check of its results."""

    name: str
    policy: Policy
    run: Callable


def trials(dtype):
    """Those whose blocks wait for one another come last, so that a hang hides the least."""
    listed = [Trial("cumulative average", AUTOMATIC, partial(_cumulative_average, dtype))]
    for name, (shape, arrange) in STEP_INPUTS.items():
        joint = partial(_synchronised, shape, dtype, arrange)
        listed.append(Trial(f"synchronised, {name}", FORCED, joint))
        for kernel in SIGNATURES:
            step = partial(_step_kernel, kernel, shape, dtype, arrange)
            listed.append(Trial(f"{kernel}, {name}", FORCED, step))
    plans = PLANS | FULL_BLOCKS
    persistent = [plan for plan in plans if "persistent" in plan]
    for plan, fusion, mode in (
        *product(plans, FUSIONS, ("training", "inference")),
        *product(persistent, OTHER_KINDS, ["training"]),
    ):
        policy, shape, layout = plans[plan]
        if policy in (
            NCHW_GROUPS,
            NHWC_GROUPS,
        ):  # room for a block group in every dtype, and not many
            policy = replace(policy, blocks=48 if dtype == "float64" else 24)
        options = {**(FUSIONS | OTHER_KINDS)[fusion], "training": mode == "training"}
        run = partial(_norm, shape, dtype, layout, options)
        listed.append(Trial(f"{plan}, {fusion}, {mode}", policy, run))
    plans = GROUP_PLANS | FULL_GROUP_BLOCKS
    for plan, fusion in (
        *product(plans, FUSIONS),
        *product([plan for plan in plans if re.search(BY_KIND, plan)], ("relu", "silu")),
    ):
        policy, shape, groups, layout = plans[plan]
        options = {**(FUSIONS | OTHER_KINDS)[fusion], "num_groups": groups}
        run = partial(_norm, shape, dtype, layout, options)
        listed.append(Trial(f"group norm, {plan}, {fusion}", policy, run))
    for plan, fusion in (
        *product(SLICE_PLANS, FUSIONS),
        *product(
            [plan for plan in SLICE_PLANS if "nchw_persistent vector" in plan], ("relu", "silu")
        ),
    ):
        policy, shape, groups, layout = SLICE_PLANS[plan]
        options = {**(FUSIONS | OTHER_KINDS)[fusion], "num_groups": groups}
        run = partial(_norm, shape, dtype, layout, options, change=partial(sliced, layout=layout))
        listed.append(Trial(f"slices, {plan}, {fusion}", policy, run))
    run = partial(
        _norm,
        (3, 40, 6, 12),
        dtype,
        "nchw",
        {},
        change=partial(sliced, layout="nhwc", names=["dy"]),
    )
    listed.append(Trial("dy in another layout", AUTOMATIC, run))
    for stencil, activation, shape in product(STENCILS, convolution.ACTIVATIONS[1:], IMAGES):
        if dtype in convolution.DTYPES:
            options = {"depthwise": stencil, "activation": activation}
            run = partial(_norm, shape, dtype, "nhwc", options)
            listed.append(Trial(f"depthwise {stencil}, {activation}, {shape}", AUTOMATIC, run))
    return sorted(
        listed, key=lambda trial: bool(re.search("groups.*training|exchange", trial.name))
    )


def _norm(shape, dtype, layout, options, runner, change=lambda case: case):
    case = Case.around(LAYOUTS[layout](varied(shape, dtype)), **options)
    if runner.backend.policy.scalar:
        case = replace(case, x=unaligned(case.x), dy=unaligned(case.dy))
    case = change(case)
    return partial(assert_within_tolerance, case, runner.run(case))


def _cumulative_average(dtype, runner):
    case = Case.around(varied((5, 3, 7), dtype), momentum=1 / 4)
    state = _state(case, runner)
    nbnorm.batch_norm(runner.put(case.x), **state, momentum=None, backend=runner.backend)

    def check():
        assert to_host(state.pop("num_batches_tracked")) == 4
        assert all(case.bars()[name].worst(to_host(state[name])) <= 1 for name in state)

    return check


def _step_kernel(kernel, shape, dtype, arrange, runner):
    arrays = arguments(shape, dtype)
    arrays |= {name: arrange(arrays[name]) for name in TENSORS}
    moved = {name: runner.put(arrays[name]) for name in argument_names(kernel)}
    with standing_in(runner.backend):
        result = getattr(nbnorm.kernels, kernel)(*moved.values())

    def check():
        share = bound_for(kernel, arrays).worst(to_host(moved.get(written_by(kernel), result)))
        assert share <= 1, f"its error is {share} times the tolerance"

    return check


def _synchronised(shape, dtype, arrange, runner):
    case = Case.around(arrange(varied(shape, dtype)))
    x, dy, weight, bias = map(runner.put, (case.x, case.dy, case.weight, case.bias))
    state = _state(case, runner)
    with standing_in(runner.backend):
        y, saved = joint_forward(x, weight, bias, **state)
        results = {"y": y, **joint_backward(dy, saved), **state}
    results = {name: to_host(array) for name, array in results.items()}
    whole = replace(case, x=np.concatenate([case.x] * 2), dy=np.concatenate([case.dy] * 2))
    return partial(assert_make_up_the_whole, whole, [results] * 2)


def _state(case, runner):
    return {
        "running_mean": runner.put(case.running_mean),
        "running_var": runner.put(case.running_var),
        "num_batches_tracked": runner.put(np.array([3])),
    }
