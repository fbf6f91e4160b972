"""A norm in Dynamo's graph as a `NormSpec` and its `Operands`, which are nodes."""

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels.gpu.nchw.plan import vectors_in_small_group
from ...spec import NormSpec, Operands
from .._private import is_plain_fake
from ..eligibility import PARAMETER_DTYPES
from ..patches import IS_STOCK
from ..patterns import TORCHS_NORMS, records_of
from .examples import example, is_subclass_input, storages

TINY = 2**17  # values: up to so many, a launch's latency decides, and Inductor's is lower


class LeftToInductor(Exception):
    def __init__(self, which: str, cure: str = "") -> None:
        """`which` says what such layers have in common."""
        self.which, self.cure = which, cure


def is_torchs_norm(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in TORCHS_NORMS


def parse(node: fx.Node) -> tuple[NormSpec, Operands]:
    """Our operator's result for these may differ from the node's in dtype and layout."""
    if not IS_STOCK[TORCHS_NORMS[node.target]]():
        raise LeftToInductor("that are patched")
    spec, operands = records_of(node.target, node.args, node.kwargs)
    if spec.training is not True:
        raise LeftToInductor("with frozen statistics, which it merges into their neighbours")
    if type(spec.momentum) not in (int, float) or type(spec.eps) not in (int, float):
        # If they are the layer's attributes, Dynamo comes back with their values.
        raise LeftToInductor("whose momentum or eps is not a constant", "convert the model first")
    if spec.norm == "group" and (type(spec.num_groups) is not int or spec.num_groups < 1):
        raise LeftToInductor("whose count of groups is not a constant")
    if not all(is_plain_fake(example(each)) for each in operands if each is not None):
        raise LeftToInductor("on tensors that dispatch for themselves, or under torch.func")
    if any(map(is_subclass_input, operands)):
        raise LeftToInductor("that read a tensor subclass as it enters the graph")
    if not _kernels_take(spec, Operands(*map(example, operands))):
        raise LeftToInductor("with arguments that the kernels do not take")
    memory, written = storages(operands), storages([operands.running_mean, operands.running_var])
    if any(memory.count(each) > 1 for each in written):
        raise LeftToInductor("whose running statistics share memory with another argument")
    if is_tuned_for(x := example(operands.x)) and (which := _where_inductor_is_faster(spec, x)):
        raise LeftToInductor(f"{which}, where it is faster")
    return spec, operands


def is_tuned_for(x: Tensor) -> bool:
    """The comparison with Inductor was made on a GPU."""
    return x.is_cuda


def _where_inductor_is_faster(spec: NormSpec, x: Tensor) -> str | None:
    """A length that is dynamic counts as one at which we are faster, so that no guard is added."""
    if spec.norm == "batch":
        return None
    if statically_known_true(x.shape[0] == 1) and statically_known_true(x.numel() <= TINY):
        return "on one small sample"
    is_matrix = all(statically_known_true(length == 1) for length in x.shape[2:])
    if spec.num_groups and is_matrix and type(channels := x.shape[1]) is int:
        vectors = vectors_in_small_group(channels // spec.num_groups * x.dtype.itemsize)
        return None if vectors else "on a matrix with groups of an awkward size"
    return None


def _kernels_take(spec: NormSpec, examples: Operands) -> bool:
    """For every input that the graph serves. What torch might refuse is left to it."""
    x = examples.x
    if not (x.is_cuda or x.is_cpu) or x.dtype not in PARAMETER_DTYPES or x.ndim < 2:
        return False
    statistics = [t for t in (examples.running_mean, examples.running_var) if t is not None]
    per_channel = [t for t in (examples.weight, examples.bias) if t is not None] + statistics
    several_channels = spec.norm == "group" and statically_known_true(x.shape[1] > spec.num_groups)
    several_places = any(statically_known_true(length > 1) for length in x.shape[2:])
    return (
        spec.eps > 0
        and all(statically_known_true(length > 0) for length in x.shape)
        and (spec.norm == "batch" or several_channels or several_places)
        and len(statistics) != 1
        and not any(each.requires_grad for each in statistics)
        and all(each.dtype in PARAMETER_DTYPES[x.dtype] for each in per_channel)
        and all(each.device == x.device and each.ndim == 1 for each in per_channel)
    )
