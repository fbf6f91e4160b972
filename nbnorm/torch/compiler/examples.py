"""What Dynamo's graph knows of its tensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import SymFloat, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._private import is_plain_fake, real_input_of
from ..eligibility import PLAIN

EXAMPLE = "example_value"
SUBCLASS = "nbnorm_subclass"  # in the `meta` of a checkpoint's inputs


def example(node: Any) -> Any:
    """The fake tensor that Dynamo has for it, if any."""
    return node.meta.get(EXAMPLE) if isinstance(node, fx.Node) else None


def add_node(create: Callable[..., fx.Node], target: Any, args: Any, like: Any) -> fx.Node:
    node = create(target, args)
    node.meta[EXAMPLE] = like
    return node


def storages(nodes: Iterable[Any]) -> list[Any]:
    """The memory of those that are plain tensors."""
    return [value.untyped_storage() for value in map(example, nodes) if is_plain_fake(value)]


def is_subclass_input(node: Any) -> bool:
    """In a graph's first run, torch lets no operator have such a tensor. Results are plain."""
    if not isinstance(node, fx.Node):
        return False
    value = real_input_of(node)
    return node.meta.get(SUBCLASS, isinstance(value, Tensor) and type(value) not in PLAIN)


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


def switches_mode(node: fx.Node) -> bool:
    """The nodes that switch gradients, autocast or streams are among those with no value."""
    return not isinstance(example(node), Tensor | SymInt | SymFloat | tuple | list)


def are_alike(a: Any, b: Any) -> bool:
    """In shape, dtype and device, for every input that the graph serves."""
    if not (is_plain_fake(a) and is_plain_fake(b)):
        return False
    return (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim) and all(
        statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True)
    )


def are_laid_out_alike(a: Any, b: Any) -> bool:
    """A later `view` may rely on that."""
    return all(
        statically_known_true(length == 1) or statically_known_true(m == n)
        for length, m, n in zip(a.shape, a.stride(), b.stride(), strict=True)
    )
