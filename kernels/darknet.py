"""Darknet's ten batch norm kernels, tuned: each is one pass over the tensor and one finalizer.

Tensors are (batch, filters, ...), with m values for each filter. The other arrays have one value
for each filter, in any shape and float dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from . import checks, dispatch
from .formulas import darknet
from .formulas.darknet import Affine, Centres, Delta, Reduction, Spread, Variance
from .formulas.structs import Address, Parameter
from .passes import NOT_GIVEN, Passes, parameter_of
from .pipeline import runner
from .pipeline.plan import PlanBuilder
from .pipeline.staging import Staging
from .tensor.array import Array, as_array
from .tensor.layout import row_major

TENSORS = "x", "x_norm", "delta"


def fast_mean(x: Any, *, out: Any = None) -> Any:
    """Return sum(x) / m, for each filter.

    Args:
        x: a (batch, filters, ...) array of floats, with m values for each filter.
        out: where the result goes, with one value for each filter. By default it is new.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> fast_mean(x).tolist()
        [2.0, 20.0]

    The plain kernel is `nbnorm.kernels.plain.fast_mean_kernel`. The tuned one is `moments`, in
    kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    return _run(_mean, "out", {"x": x, "out": out})


def fast_variance(x: Any, mean: Any, *, ddof: int = 1, out: Any = None) -> Any:
    """Return sum((x - mean)**2) / (m - ddof), for each filter.

    Args:
        x: a (batch, filters, ...) array of floats, with m values for each filter.
        mean: one value for each filter.
        ddof: 1, as in Darknet, or 0 for the variance that other frameworks normalize with.
        out: where the result goes, with one value for each filter. By default it is new.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> fast_variance(x, np.array([2.0, 20])).tolist()
        [2.0, 200.0]

    The plain kernel is `nbnorm.kernels.plain.fast_variance_kernel`. The tuned one is `moments`, in
    kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    return _run(_variance, "out", {"x": x, "mean": mean, "out": out}, ddof=ddof)


def normalize(x: Any, mean: Any, variance: Any, *, eps: float = 1e-5) -> None:
    """x = (x - mean) / sqrt(variance + eps), in place.

    Args:
        x: a (batch, filters, ...) array of floats, which is overwritten.
        mean, variance: one value for each filter.
        eps: added to the variance, inside the root.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> normalize(x, np.array([2.0, 20]), np.array([1.0, 4]), eps=0)
        >>> x.tolist()
        [[-1.0, -5.0], [1.0, 5.0]]

    The plain kernel is `nbnorm.kernels.plain.normalize_kernel`. The tuned one is `normalize`, in
    kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    _run(_affine, "x", {"x": x, "mean": mean, "variance": variance}, eps)


def scale_bias(x: Any, scales: Any) -> None:
    """x *= scales, in place.

    Args:
        x: a (batch, filters, ...) array of floats, which is overwritten.
        scales: one value for each filter.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> scale_bias(x, np.array([2.0, -1]))
        >>> x.tolist()
        [[2.0, -10.0], [6.0, -30.0]]

    The plain kernel is `nbnorm.kernels.plain.scale_bias_kernel`. The tuned one is `normalize`, in
    kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    _run(_affine, "x", {"x": x, "scales": scales})


def add_bias(x: Any, biases: Any) -> None:
    """x += biases, in place.

    Args:
        x: a (batch, filters, ...) array of floats, which is overwritten.
        biases: one value for each filter.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> add_bias(x, np.array([2.0, -1]))
        >>> x.tolist()
        [[3.0, 9.0], [5.0, 29.0]]

    The plain kernel is `nbnorm.kernels.plain.add_bias_kernel`. The tuned one is `normalize`, in
    kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    _run(_affine, "x", {"x": x, "biases": biases})


def backward_bias(bias_updates: Any, delta: Any) -> None:
    """bias_updates += sum(delta), for each filter.

    Args:
        bias_updates: one value for each filter, which is added to.
        delta: a (batch, filters, ...) array of floats: the gradient.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> delta = np.array([[1.0, 2], [3, 4]])
        >>> updates = np.zeros(2)
        >>> backward_bias(updates, delta)
        >>> updates.tolist()
        [4.0, 6.0]

    The plain kernel is `nbnorm.kernels.plain.backward_bias_kernel`. The tuned one is `moments`, in
    kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    _run(_bias_updates, "bias_updates", {"delta": delta, "bias_updates": bias_updates})


def backward_scale(x_norm: Any, delta: Any, scale_updates: Any) -> None:
    """scale_updates += sum(delta * x_norm), for each filter.

    Args:
        x_norm: x as `normalize` left it, in delta's shape and dtype.
        delta: a (batch, filters, ...) array of floats: the gradient.
        scale_updates: one value for each filter, which is added to.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> delta = np.array([[1.0, 2], [3, 4]])
        >>> updates = np.zeros(2)
        >>> backward_scale(np.array([[-1.0, -1], [1, 1]]), delta, updates)
        >>> updates.tolist()
        [2.0, 2.0]

    The plain kernel is `nbnorm.kernels.plain.backward_scale_kernel`. The tuned one is
    `gradient_sums`, in kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    given = {"x_norm": x_norm, "delta": delta, "scale_updates": scale_updates}
    _run(_scale_updates, "scale_updates", given)


def fast_mean_delta(delta: Any, variance: Any, *, eps: float = 1e-5, out: Any = None) -> Any:
    """Return -sum(delta) / sqrt(variance + eps), for each filter.

    Args:
        delta: a (batch, filters, ...) array of floats: the gradient.
        variance: one value for each filter.
        eps: added to the variance, inside the root.
        out: where the result goes, with one value for each filter. By default it is new.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> delta = np.array([[1.0, 2], [3, 4]])
        >>> fast_mean_delta(delta, np.array([1.0, 4]), eps=0).tolist()
        [-4.0, -3.0]

    The plain kernel is `nbnorm.kernels.plain.fast_mean_delta_kernel`. The tuned one is `moments`,
    in kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    return _run(_mean_delta, "out", {"delta": delta, "variance": variance, "out": out}, eps)


def fast_variance_delta(
    x: Any, delta: Any, mean: Any, variance: Any, *, eps: float = 1e-5, out: Any = None
) -> Any:
    """Return -sum(delta * (x - mean)) / 2 / (variance + eps)**1.5, for each filter.

    Args:
        x: a (batch, filters, ...) array of floats, with m values for each filter.
        delta: the gradient, in x's shape and dtype.
        mean, variance: one value for each filter.
        eps: added to the variance, inside the root.
        out: where the result goes, with one value for each filter. By default it is new.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> delta = np.array([[1.0, 2], [3, 4]])
        >>> mean, variance = np.array([2.0, 20]), np.array([1.0, 4])
        >>> fast_variance_delta(x, delta, mean, variance, eps=0).tolist()
        [-1.0, -1.25]

    The plain kernel is `nbnorm.kernels.plain.fast_variance_delta_kernel`. The tuned one is
    `gradient_sums`, in kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    given = {"x": x, "delta": delta, "mean": mean, "variance": variance, "out": out}
    return _run(_variance_delta, "out", given, eps)


def normalize_delta(
    x: Any,
    mean: Any,
    variance: Any,
    mean_delta: Any,
    variance_delta: Any,
    delta: Any,
    *,
    eps: float = 1e-5,
) -> None:
    """delta = delta / sqrt(variance + eps) + (2 variance_delta (x - mean) + mean_delta) / m.

    Args:
        x: a (batch, filters, ...) array of floats, with m values for each filter.
        mean, variance, mean_delta, variance_delta: one value for each filter.
        delta: the gradient, in x's shape and dtype. It is overwritten with the gradient of x.
        eps: added to the variance, inside the root.

    Example:
        >>> import numpy as np  # on a GPU: import cupy as np
        >>> x = np.array([[1.0, 10], [3, 30]])
        >>> delta = np.array([[1.0, 2], [3, 4]])
        >>> mean, ones = np.array([2.0, 20]), np.ones(2)
        >>> normalize_delta(x, mean, ones, 2 * ones, ones, delta, eps=0)
        >>> delta.tolist()
        [[1.0, -7.0], [5.0, 15.0]]

    The plain kernel is `nbnorm.kernels.plain.normalize_delta_kernel`. The tuned one is
    `input_gradient`, in kernels/gpu/nchw/multipass.py and kernels/gpu/nhwc/multipass.py.
    """
    given = {"x": x, "delta": delta, "mean": mean, "variance": variance}
    given |= {"mean_delta": mean_delta, "variance_delta": variance_delta}
    _run(_input_delta, "delta", given, eps)


def _run(
    formula: Callable[[_Job], None],
    target: str,
    given: dict[str, Any],
    eps: Any = 0.0,
    ddof: Any = 0,
) -> Any:
    """`target` names the one argument that is written. If it is "out" and None, it is made."""
    arrays = {n: as_array(a, n) for n, a in given.items() if a is not None or n != "out"}
    results, _ = runner.run(_plan, arrays, (formula, target, eps, ddof))
    # Another library's `out` is seen through CuPy, but the caller gets their own object back.
    return results[target].native if given[target] is None else given[target]


def _plan(
    plan: PlanBuilder,
    arrays: dict[str, Array],
    formula: Callable[[_Job], None],
    target: str,
    eps: Any,
    ddof: Any,
) -> None:
    """The first tensor sets the sizes and the memory order."""
    first = next(iter(arrays))
    x, view = checks.tensor(arrays[first], 1, first)
    for name, array in arrays.items():
        if name in TENSORS:
            checks.like(array, name, x, first)
        else:
            checks.per_channel(array, name, x, view, first)
    read = {name: array for name, array in arrays.items() if name != target}
    checks.outputs({target: arrays.get(target)}, {**read})
    eps, ddof = checks.finite(eps, "eps", 0), checks.degrees_of_freedom(ddof, "ddof")
    if target in arrays:
        plan.mutated.append(target)
    else:
        arrays[target] = plan.output(target, row_major((view.channels,), x.layout.dtype.acc))

    if not x.layout.size:
        if target == "out":
            plan.fill(arrays[target], math.nan if formula in (_mean, _variance) else 0.0)
        return
    if view.count <= ddof:
        raise ValueError(
            f"ddof must be below the number of values per channel, which is {view.count} for x "
            f"of shape {x.layout.shape}, got {ddof}"
        )
    staging = Staging(plan, view)
    for name, array in arrays.items():
        dense = staging.tensor if name in TENSORS else staging.per_channel
        arrays[name] = dense(array, read=name != "out", write=name == target)
    tensors = tuple(array for name, array in arrays.items() if name in TENSORS)
    passes = dispatch.native_passes(plan, view, tensors)
    formula(_Job(passes, [tensor.address for tensor in tensors], arrays, target, eps, ddof))
    staging.commit()


class _Job(NamedTuple):
    """One function's arguments, checked and dense."""

    passes: Passes
    tensors: list[Address]
    arrays: dict[str, Array]
    target: str
    eps: float
    ddof: int

    @property
    def m(self) -> float:
        return float(self.passes.view.count)

    @property
    def spread(self) -> Spread:
        return Spread(self.parameter("variance"), self.eps)

    def parameter(self, name: str) -> Parameter:
        return parameter_of(self.arrays.get(name))

    def reduction(self, factor: float) -> Reduction:
        """`out` is overwritten, and any other target is added to."""
        result = self.parameter(self.target)
        addend = NOT_GIVEN if self.target == "out" else result
        return Reduction(result, addend, factor, self.parameter("mean"), self.spread)


def _mean(job: _Job, factor: float = 1.0) -> None:
    partials = job.passes.moments(*job.tensors)
    job.passes.finalize(darknet.scaled_mean, partials, job.reduction(factor))


def _bias_updates(job: _Job) -> None:
    _mean(job, job.m)


def _mean_delta(job: _Job) -> None:
    _mean(job, -job.m)


def _variance(job: _Job) -> None:
    params = Variance(job.parameter("out"), job.parameter("mean"), job.m, job.m - job.ddof)
    job.passes.finalize(darknet.variance_about, job.passes.moments(*job.tensors), params)


def _scale_updates(job: _Job, factor: float = 1.0) -> None:
    x, delta = job.tensors
    partials = job.passes.gradient_sums(x, delta, _centres(job))
    job.passes.finalize(darknet.scaled_products, partials, job.reduction(factor))


def _variance_delta(job: _Job) -> None:
    _scale_updates(job, -0.5)


def _affine(job: _Job) -> None:
    mean, scales, biases = map(job.parameter, ("mean", "scales", "biases"))
    params, (x,) = Affine(mean, job.spread, scales, biases), job.tensors
    job.passes.normalize(x, x, job.passes.each_channel(darknet.affine_map, params))


def _input_delta(job: _Job) -> None:
    mean, *deltas = map(job.parameter, ("mean", "mean_delta", "variance_delta"))
    params, (x, delta) = Delta(mean, job.spread, deltas[0], deltas[1], job.m), job.tensors
    coefficients = job.passes.each_channel(darknet.delta_map, params)
    job.passes.input_gradient(x, delta, delta, coefficients)


def _centres(job: _Job) -> Address:
    """The means, or zeros, in the type of the arithmetic."""
    mean, view = job.parameter("mean"), job.passes.view
    real = view.working.dtype.acc
    if mean.code == real.code:
        return mean.address
    address = job.passes.plan.scratch(view.channels * real.itemsize)
    job.passes.each_channel(darknet.rounded_mean, Centres(address, mean))
    return address
