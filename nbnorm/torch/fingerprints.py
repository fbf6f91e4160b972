"""Recognises another library's function by what it says, whatever it is called."""

import ast
import hashlib
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


def fingerprint(function: Any) -> str | None:
    """A digest of its parameters and statements. None if its source is not at hand."""
    if type(function) is not FunctionType or function.__defaults__:
        return None
    if function.__code__.co_freevars not in ((), ("__class__",)):  # `super()` needs that one
        return None
    code, digest = _as_first_seen(function)
    return digest if code is function.__code__ else _of_code(function.__code__)


@lru_cache(maxsize=256)
def _as_first_seen(function: FunctionType) -> tuple[CodeType, str | None]:
    """Layers ask on every call, and code is slow to hash."""
    return function.__code__, _of_code(function.__code__)


@lru_cache(maxsize=256)
def _of_code(code: CodeType) -> str | None:
    source = "".join(linecache.getlines(code.co_filename))
    try:
        tree = ast.parse(source)
        compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    if code not in _nested(compiled):  # the file has changed, or the code was rewritten
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
            statements = [ast.unparse(each) for each in node.body if not _is_comment(each)]
            text = "\n".join([*code.co_varnames[: code.co_argcount], *statements])
            return hashlib.sha256(text.encode()).hexdigest()[:16]
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_comment(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
