"""Numbers that promote as Numba's do."""

import ast
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np


class Single(np.float32):
    """With a Python number it gives a float64. NumPy's would stay float32, and lose precision."""


def _promoting(name: str) -> Callable[[Any, Any], Any]:
    single, double = getattr(np.float32, name), getattr(np.float64, name)

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, np.float32):
            return Single(single(np.float32(self), np.float32(other)))
        return double(np.float64(self), other)

    return method


for _operator in "add", "sub", "mul", "truediv":
    for _name in f"__{_operator}__", f"__r{_operator}__":
        setattr(Single, _name, _promoting(_name))


class Retyping(ast.NodeTransformer):
    """In functions, gives these types to what calls and divisions return.

    Python's own floats would not promote a float32, and would raise at a division by zero.
    """

    NAMES: ClassVar[dict[str, Any]] = {
        "_nbnorm_typed": lambda value: (
            _TYPES[type(value)](value) if type(value) in _TYPES else value
        ),
        "_nbnorm_divisor": lambda value: (
            np.float64(value) if type(value) in (int, float) else value
        ),
    }
    _depth = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._depth += 1
        node.body = [self.visit(statement) for statement in node.body]
        self._depth -= 1
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return self._through("_nbnorm_typed", node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Div):
            node.right = self._through("_nbnorm_divisor", node.right)
        return node

    def _through(self, function: str, node: ast.expr) -> ast.expr:
        call = ast.Call(ast.Name(function, ast.Load()), [node], [])
        return ast.fix_missing_locations(ast.copy_location(call, node)) if self._depth else node


_TYPES: dict[type, Any] = {float: np.float64, np.float32: Single}


def caster(dtype: Any) -> Callable[[Any], Any]:
    """What a store does to a value. `dtype` is NumPy's or Numba's."""
    kind = numpy_dtype(dtype).type
    return Single if kind is np.float32 else kind


def numpy_dtype(dtype: Any) -> Any:
    return np.dtype(dtype if isinstance(dtype, type) else str(dtype))


def garbage(dtype: Any) -> Any:
    """What unwritten memory holds. It shows in any result that uses it."""
    kind = numpy_dtype(dtype)
    return caster(dtype)(np.iinfo(kind).max // 3 if kind.kind in "iu" else np.nan)
