"""Someone else's norm as a torch module: one call sets its state, and runs it both ways."""

from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from itertools import islice
from typing import Any

from ...calls import COUNTER
from ..findings import Script
from ..generate.scope import Scope
from ..generate.strategies import VALUES, draw_problems
from ..problem import Problem
from .candidate import called, reason_to_skip
from .functions import RUNNING, Call, Function, home_of, import_as

# torch's name for each attribute, and the others that it commonly goes by.
NAMES = {
    "weight": ("weight", "gamma", "scale"),
    "bias": ("bias", "beta"),
    "running_mean": ("running_mean", "moving_mean"),
    "running_var": ("running_var", "moving_var"),
    "num_batches_tracked": ("num_batches_tracked",),
    "eps": ("eps", "epsilon"),
    "momentum": ("momentum",),
}
TRIES = 200


class Modules:
    """`factory` takes the channels, or for group norm the groups and the channels."""

    def __init__(self, factory: Function, device: str) -> None:
        self._torch = import_module("torch")
        if isinstance(factory, self._torch.nn.Module) or not callable(factory):
            raise TypeError(
                "factory must be a class or function that makes the module for a number of "
                f"channels, got an instance of {type(factory).__name__}"
            )
        self._factory, self._device = factory, device

    def fitted(self, scope: Scope) -> Scope:
        """The scope, kept to what the modules have."""
        module = self._example(scope)
        has = _attributes(module)
        known = {id(getattr(module, attribute)) for attribute in has.values()}
        loose = [(n, a) for n, a in vars(module).items() if isinstance(a, self._torch.Tensor)]
        state = (*module.named_parameters(), *module.named_buffers(), *loose)
        if unknown := [name for name, tensor in state if id(tensor) not in known]:
            raise ValueError(
                "factory must make a module whose only tensors are its own weight, bias, "
                f"running_mean, running_var and {COUNTER}, got {unknown}"
            )
        running = all(name in has for name in RUNNING) and scope.norm != "group"
        choices: dict[str, Any] = {name: (name in has,) for name in ("weight", "bias")}
        choices["running"] = (running,)
        if not running:
            choices["training"] = (True,)
        # What cannot be set is taken to be torch's default, unless the user has said otherwise.
        choices |= {
            name: (getattr(Problem, name),) for name in ("eps", "momentum") if name not in has
        }
        if "momentum" in has and COUNTER in has and running and scope.norm == "batch":
            choices["momentum"] = (*VALUES["momentum"], None)
        elif None in scope.choices.get("momentum", ()):
            raise ValueError(f"momentum must be a number for a module with no {COUNTER}, got None")
        return replace(scope, choices={**choices, **scope.choices})

    def calls(self, problem: Problem) -> list[Call]:
        parameters = [name for name in ("weight", "bias") if getattr(problem, name)]
        buffers = [*RUNNING] * (problem.running and problem.norm != "group")
        buffers += [COUNTER] * (problem.momentum is None)
        made, torch = cache(lambda: self._made(problem)), self._torch

        def tensors(names: list[str]) -> list[Any]:
            """Looked up each time, since a module may bind a new tensor to a buffer's name."""
            has = _attributes(made())
            return [getattr(made(), has[name]) for name in names]

        def loaded(training: bool, state: tuple[Any, ...]) -> Any:
            with torch.no_grad():
                for tensor, values in zip(tensors(parameters + buffers), state, strict=True):
                    tensor.copy_(values.reshape(tensor.shape))
            return made().train(training)

        def run(training: bool, x: Any, dy: Any, *state: Any) -> list[Any]:
            module = loaded(training, state)
            with torch.enable_grad():
                leaves = [tensor.requires_grad_() for tensor in (x, *tensors(parameters))]
                y = module(x)
                gradients = torch.autograd.grad(y, leaves, dy)
            return [y, *gradients, *(tensor.double() for tensor in tensors(buffers))]

        def infer(x: Any, *state: Any) -> Any:
            module = loaded(False, state)
            with torch.no_grad():
                return module(x)

        outputs = ("y", "dx", *(f"d{name}" for name in parameters), *buffers)
        inputs = ("x", "dy", *parameters, *buffers)
        # With no running statistics, evaluation must do as training does.
        modes = {"module": problem.training} | ({} if buffers else {"module.eval()": False})
        calls = [Call(name, partial(run, mode), inputs, outputs) for name, mode in modes.items()]
        if not all(modes.values()):  # it may have a path of its own for when no gradient is needed
            calls.append(Call("module under no_grad", infer, ("x", *parameters, *buffers), ("y",)))
        return calls

    def script(self) -> Script:
        return Script(tuple(import_as("module", home_of(self._factory))), ("module=module",))

    def _example(self, scope: Scope) -> Any:
        for problem in islice(draw_problems(scope, 0), TRIES):
            try:
                return called(Call("factory", self._made, ("problem",), ()), [problem])
            except Exception as error:
                if not reason_to_skip(error):
                    raise
        raise ValueError(f"factory must make a module for some shape, but it skipped {TRIES}")

    def _made(self, problem: Problem) -> Any:
        module = self._factory(*[problem.num_groups] * (problem.norm == "group"), problem.shape[1])
        if not isinstance(module, self._torch.nn.Module):
            raise TypeError(f"factory must make a torch module, got {type(module).__name__}")
        module = module.to(self._device)
        for name in ("eps", "momentum"):
            for attribute in NAMES[name]:
                if hasattr(module, attribute):
                    setattr(module, attribute, getattr(problem, name))
        return module.double() if problem.dtype == "float64" else module


def _attributes(module: Any) -> dict[str, str]:
    """What the module calls each of those that it has. Only a momentum may be None."""
    return {
        name: attribute
        for name, attributes in NAMES.items()
        for attribute in reversed(attributes)
        if getattr(module, attribute, None) is not None
        or (name == "momentum" and hasattr(module, attribute))
    }
