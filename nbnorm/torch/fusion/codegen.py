"""A traced graph as a Python function that makes one call for each node.

fx's own source does not always mean the same as the graph: `b = a; b += 1` changes an integer `a`,
`(-2) ** x` loses its brackets, and a child named "in" is a syntax error.
"""

from collections.abc import Callable
from typing import Any

from torch import fx


class _Name(str):
    __repr__ = str.__str__  # so a nest of names prints as source


def function_of(graph: fx.Graph, callees: dict[str, Any], title: str) -> Callable[..., Any]:
    """It takes the graph's inputs. `callees` has what each `call_module` node names."""
    variables = {node: _Name(f"v{index}") for index, node in enumerate(graph.nodes)}
    last_users = {used: node for node in graph.nodes for used in (node, *node.all_input_nodes)}
    constants: dict[str, Any] = {}

    def name_of(value: Any) -> _Name:
        if isinstance(value, fx.Node):
            return variables[value]
        constants[name := _Name(f"c{len(constants)}")] = value
        return name

    inputs, lines = [], []
    for node, variable in variables.items():
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), name_of)
        if node.op == "placeholder":
            inputs.append(variable)
        elif node.op == "output":
            lines.append(f"return {args[0]!r}")
        else:
            callee = name_of(callees[node.target] if node.op == "call_module" else node.target)
            arguments = [*map(repr, args), *([f"**{kwargs!r}"] if kwargs else [])]
            lines.append(f"{variable} = {callee}({', '.join(arguments)})")
            finished = [used for used in (node, *node.all_input_nodes) if last_users[used] is node]
            lines += [f"del {variables[used]}" for used in finished]
    source = "\n    ".join([f"def forward({', '.join(inputs)}):", *lines])
    exec(compile(source, f"<fused {title}>", "exec"), constants)
    return constants.pop("forward")
