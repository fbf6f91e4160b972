"""Which code may be traced, judged by its instructions. One that is not listed is refused.

Each listed instruction either moves values about or asks the value itself what to do, so a
proxy can record or refuse it. `is` asks nobody, so its operand is checked here.
"""

import dis
from types import CodeType, FrameType
from typing import Any, NamedTuple


class Untraceable(Exception):
    """The forward does something that a graph would not repeat."""


_GROUPS = (  # in the spellings of Python 3.11 to 3.14
    "RESUME NOP NOT_TAKEN POP_TOP PUSH_NULL COPY SWAP RETURN_VALUE RETURN_CONST",
    "LOAD_CONST LOAD_SMALL_INT LOAD_GLOBAL LOAD_ATTR LOAD_METHOD",
    "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW STORE_FAST DELETE_FAST",
    "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    "STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST",
    "PRECALL KW_NAMES CALL CALL_KW CALL_FUNCTION_EX",
    "BINARY_OP BINARY_SUBSCR BINARY_SLICE COMPARE_OP CONTAINS_OP IS_OP TO_BOOL",
    "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT UNARY_NOT INTRINSIC_UNARY_POSITIVE",
    "BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_MAP BUILD_CONST_KEY_MAP DICT_MERGE",
    "LIST_APPEND LIST_EXTEND LIST_TO_TUPLE INTRINSIC_LIST_TO_TUPLE UNPACK_SEQUENCE",
    "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE BUILD_STRING",
    "GET_ITER FOR_ITER END_FOR POP_ITER JUMP_FORWARD JUMP_BACKWARD",
    "POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE",
    "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP",
    "LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT RAISE_VARARGS",
)
_ALLOWED = frozenset(name for group in _GROUPS for name in group.split())


class _Step(NamedTuple):
    name: str
    argument: Any
    is_target: bool  # of a jump, so the step before it may not have run


class NamesRead(NamedTuple):
    global_names: set[str]
    compared: set[str]  # the parameters that `is` looks at


def check(code: CodeType) -> NamesRead:
    """Raises `Untraceable` unless proxies would notice all that this method does with them."""
    if code.co_freevars or code.co_cellvars:
        raise Untraceable("it uses a closure, a decorator or super()")
    if code.co_exceptiontable:
        raise Untraceable("it uses `with`, `try`, `yield` or a comprehension")
    steps, reads = _steps(code), NamesRead(set(), set())
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    parameters -= {name for step in steps for name in _stored(step)}
    this = parameters & set(code.co_varnames[: min(code.co_argcount, 1)])
    for index, (name, argument, _) in enumerate(steps):
        if name not in _ALLOWED:
            raise Untraceable(f"it uses the instruction {name}")
        if name in ("LOAD_ATTR", "LOAD_METHOD") and argument.startswith("__"):
            raise Untraceable(f"it reads {argument}")
        if name == "LOAD_GLOBAL":
            reads.global_names.add(argument)
        elif name == "IS_OP" or name.endswith("_NONE"):
            reads.compared.update(_compared(steps[: index + 1], parameters, this))
    return reads


def unpacking(frame: FrameType) -> int | None:
    """How many names the frame is unpacking a value into, if it is."""
    for step in dis.get_instructions(frame.f_code):
        if step.offset == frame.f_lasti and step.opname == "UNPACK_SEQUENCE":
            return step.arg
    return None


def _steps(code: CodeType) -> list[_Step]:
    steps, is_target = [], False
    for each in dis.get_instructions(code):
        is_target |= each.is_jump_target
        if each.opname != "EXTENDED_ARG":
            name = each.argrepr if each.opname == "CALL_INTRINSIC_1" else each.opname
            name = name.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
            steps.append(_Step(name, each.argval, is_target))
            is_target = False
    return steps


def _stored(step: _Step) -> tuple[str, ...]:
    if step.name == "STORE_FAST_STORE_FAST":
        return step.argument
    if step.name == "STORE_FAST_LOAD_FAST":
        return step.argument[:1]
    return (step.argument,) if step.name == "STORE_FAST" else ()


def _loaded(step: _Step) -> str | None:
    """The variable that the step leaves on top of the stack."""
    if "LOAD_FAST" not in step.name:
        return None
    return step.argument if isinstance(step.argument, str) else step.argument[-1]


def _compared(steps: list[_Step], parameters: set[str], this: set[str]) -> set[str]:
    """The last step tests identity: of `self.name` or of a parameter, with None, True or False."""

    def back() -> _Step:
        if steps.pop().is_target:
            raise Untraceable("it uses `is` on the result of a branch")
        return steps[-1]

    if steps[-1].name == "IS_OP":
        other = back()
        if other.name != "LOAD_CONST" or type(other.argument) not in (bool, type(None)):
            raise Untraceable("it uses `is` with other than None, True or False")
    operand = back()
    if operand.name == "LOAD_ATTR" and _loaded(back()) in this:
        return set()
    if (variable := _loaded(operand)) in parameters:
        return {str(variable)}
    raise Untraceable("it uses `is` on other than an attribute of self or a parameter")
