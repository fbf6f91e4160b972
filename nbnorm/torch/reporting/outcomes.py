"""`report`: what ran for each norm layer of a model, and why it was not more."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

from .. import classes
from .._private import backend_of
from ..compiler import backend
from ..compiler.patch import is_patched
from ..foreign import Activating
from ..fusion.forward import FusedTrace, fusion_of
from .alone import alone, bare
from .compiled_run import BREAKS_THE_GRAPH, NO_CALL, Fate, compiled_run
from .dry_run import Run, dry_run

COMPILE = 'torch.compile(model, backend="nbnorm")'
PATCH = "call nbnorm.torch.patch_inductor() first"
EAGER = "Without torch.compile:"
OUR_BACK_END = 'Compiled with backend="nbnorm", or after patch_inductor():'
INDUCTOR = "Compiled with plain Inductor, the default of torch.compile and of trainers:"
ANOTHER = "Compiled with another back end:"
NO_SUCH_NORM = "nbnorm has only batch, group and instance norm"


class Outcome(NamedTuple):
    kind: str  # the layer's class
    ours: bool  # it ran on our kernels
    fused: str  # with what, as `fusions` says it
    reason: str  # why it is not on them, or not fused
    cure: str


Outcomes = dict[str, Outcome]  # by the layer's name


@dataclass(frozen=True)
class Report:
    """Print it."""

    sections: dict[str, Outcomes]  # by their headings

    @property
    def layers(self) -> Outcomes:
        """For the model as it was given, compiled or not."""
        return next(iter(self.sections.values()))

    def __str__(self) -> str:
        if not self.layers:
            return "The model has no norm layers."
        parts = (f"{heading}\n{_summary(each)}" for heading, each in self.sections.items())
        return "\n\n".join(parts)

    __repr__ = __str__  # for a notebook


def report(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """Tell what each norm layer does in `model(*inputs, **keywords)`, eagerly and when compiled.

    It runs two forwards, and traces the second as `torch.compile` would. The model's tensors and
    attributes and the random state are left as they were.

    Example:
        >>> import torch
        >>> from nbnorm.torch import convert
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> print(report(convert(model, fuse=True), torch.randn(4, 8, 5, 5)))  # doctest: +ELLIPSIS
        Without torch.compile:
        BatchNorm2d: 1 of 1 on nbnorm
          1 fused with relu
        ...
    """
    classes.check_model(model)
    headings = dict(_headings(model, EAGER))
    with alone(model := bare(model)) as joined:
        return _report(model, lambda model: model(*inputs, **keywords), headings, joined)


def _headings(module: nn.Module, heading: str) -> Iterator[tuple[nn.Module, str]]:
    """For each module, that of the section which tells how it runs now."""
    if heading == EAGER and (compiler := backend_of(module)) is not None:
        is_ours = compiler is backend or (compiler == "inductor" and is_patched())
        heading = OUR_BACK_END if is_ours else INDUCTOR if compiler == "inductor" else ANOTHER
    yield module, heading
    for child in module.children():
        yield from _headings(child, heading)


def _report(
    model: nn.Module,
    call: Callable[[Any], Any],
    headings: dict[nn.Module, str],
    joined: list[nn.Module],
) -> Report:
    """`joined` has the layers that gather from other ranks, when the model really runs."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if classes.apparent_norm(module) or classes.is_another_norm(module)
    }
    runs = dry_run(model, layers.values(), lambda: call(model))
    eager = {name: _eager(model, name, runs.get(layer)) for name, layer in layers.items()}
    try:
        fates = compiled_run(model, layers.values(), call, joined) if layers else {}
    except Exception as error:  # the compiler can fail in any way
        why = f"torch.compile fails on this model: {type(error).__name__}: {error}".splitlines()[0]
        ours = inductor = {
            name: Outcome(each.kind, False, "", why, "") for name, each in eager.items()
        }
    else:
        ours = {name: _compiled(eager[name], m, fates.get(m)) for name, m in layers.items()}
        inductor = {name: _on_inductor(ours[name], fates.get(m)) for name, m in layers.items()}
    eager = {name: _with_a_cure(eager[name], ours[name]) for name in layers}
    another = {name: _on_another(each) for name, each in inductor.items()}
    sections = {EAGER: eager, OUR_BACK_END: ours, INDUCTOR: inductor, ANOTHER: another}
    # Some of an eager model's children may be compiled.
    sections[EAGER] = {name: sections[headings[m]][name] for name, m in layers.items()}
    shown = [EAGER, OUR_BACK_END] if headings[model] == EAGER else [headings[model]]
    return Report({each: sections[each] for each in shown + [INDUCTOR] * (not is_patched())})


def _eager(model: nn.Module, name: str, run: Run | None) -> Outcome:
    kind = type(layer := model.get_submodule(name)).__name__
    if isinstance(layer, nn.SyncBatchNorm) and "Sync" not in kind:  # it keeps its old class's name
        kind += ", synchronised"
    if run is None or not run.ours:
        return Outcome(kind, False, "", *_why_not_ours(layer, run))
    if run.detail:
        return Outcome(kind, True, run.detail, "", "")
    return Outcome(kind, True, "", *_why_not_fused(model, name))


def _compiled(eager: Outcome, layer: nn.Module, fate: Fate | None) -> Outcome:
    """Under our back end. A layer that is outside every graph runs as it does eagerly."""
    if fate is None:
        return eager
    if fate is BREAKS_THE_GRAPH:
        return Outcome(eager.kind, False, "", fate.detail, fate.cure)
    if fate.ours:
        reason = "" if fate.detail else "no add or activation that can be fused follows it"
        if fate.apart:
            reason = f"the depthwise convolution after it runs apart, as {fate.apart}"
        return Outcome(eager.kind, True, fate.detail, reason, "")
    if fate is not NO_CALL:
        reason = f"the back end leaves Inductor the layers {fate.detail}"
    elif classes.norm_of(layer) and not (classes.obstacle(layer) or _is_frozen(layer)):
        cure = "remove the break. If the input is MONAI's MetaTensor, pass x.as_tensor()"
        return Outcome(eager.kind, False, "", "a graph break leaves it uncompiled", cure)
    elif classes.apparent_norm(layer):
        reason = "its forward calls none of torch's norms, and Inductor compiles it"
    else:
        reason = NO_SUCH_NORM
    return Outcome(eager.kind, False, "", reason, fate.cure)


def _is_frozen(layer: nn.Module) -> bool:
    return not any(isinstance(layer, kinds) for kinds in classes.NORMS.values())


def _on_inductor(ours: Outcome, fate: Fate | None) -> Outcome:
    if fate is None or not fate.ours or (fate.kept and not fate.detail):
        return ours._replace(cure="") if fate and fate is not BREAKS_THE_GRAPH else ours
    reason = (
        "Inductor fuses nothing into our operator" if fate.kept else "Inductor compiles the norm"
    )
    return Outcome(ours.kind, fate.kept, "", reason, PATCH)


def _on_another(inductor: Outcome) -> Outcome:
    if inductor.cure != PATCH:
        return inductor
    return inductor._replace(
        reason=inductor.reason.replace("Inductor", "its back end"), cure=COMPILE
    )


def _with_a_cure(eager: Outcome, compiled: Outcome) -> Outcome:
    """Our back end is a cure only where it has been seen to do better."""
    better = (compiled.ours, bool(compiled.fused)) > (eager.ours, bool(eager.fused))
    return eager._replace(cure=COMPILE) if better and not eager.cure else eager


def _summary(layers: Outcomes) -> str:
    counts = Counter(layers.values())
    examples = {outcome: name for name, outcome in reversed(layers.items())}
    ordered = sorted(counts, key=lambda each: (each.kind, not each.fused, -counts[each]))
    lines = []
    for kind, group in groupby(ordered, lambda each: each.kind):
        outcomes = list(group)
        ours = sum(counts[each] for each in outcomes if each.ours)
        lines.append(f"{kind}: {ours} of {sum(map(counts.__getitem__, outcomes))} on nbnorm")
        for each in outcomes:
            example = f'layer "{examples[each]}"' if examples[each] else "the model"
            text = f"{counts[each]} {_described(each, example)}"
            lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(lines)


def _described(outcome: Outcome, example: str) -> str:
    if outcome.fused:
        but = f", such as {example}; {outcome.reason}." * bool(outcome.reason)
        return f"fused with {outcome.fused}{but}"
    state = "not fused" if outcome.ours else "not on nbnorm"
    cure = f" Cure: {outcome.cure}." if outcome.cure else ""
    return f"{state}, such as {example}: {outcome.reason}.{cure}"


def _why_not_ours(layer: nn.Module, run: Run | None) -> tuple[str, str]:
    if run is None:
        return "this forward did not call it", ""
    if (norm := classes.apparent_norm(layer)) is None:
        return NO_SUCH_NORM, ""
    if obstacle := classes.obstacle(layer):
        return f"it {obstacle}", ""
    if not classes.is_ours(layer) and norm != "batch":
        return f"{norm} norm was not asked for", 'nbnorm.torch.convert(model, norms="all")'
    if not classes.is_ours(layer):
        return "it is not converted", "nbnorm.torch.convert(model, fuse=True)"
    return (
        run.detail or "a patch or one of torch's modes needs torch's own code",
        'see "When torch\'s own code runs" in docs/pytorch.md',
    )


def _why_not_fused(model: nn.Module, name: str) -> tuple[str, str]:
    layer, (path, _, own_name) = model.get_submodule(name), name.rpartition(".")
    parent = model.get_submodule(path)
    if isinstance(layer, Activating):
        parent, own_name = layer, ""
    forward = f"{type(parent).__name__}.forward"
    if isinstance(parent, nn.ModuleList | nn.ModuleDict):
        return f"it is called out of a {type(parent).__name__}", ""
    in_use = fusion_of(parent)
    fusion = in_use or FusedTrace(parent)
    if fusion.obstacle:
        return f"{forward} cannot be traced, as {fusion.obstacle}", ""
    if own_name not in fusion.fused:
        at_once = " at once" if isinstance(layer, nn.SyncBatchNorm) else ""
        return f"no activation that can be fused follows it{at_once} in {forward}", ""
    if in_use is None and "forward" in vars(parent):
        return f"{forward} is wrapped", "convert the model before you wrap it"
    if in_use is None:
        return "the model was converted without fusion", "convert it with fuse=True"
    if not fusion.unobserved(parent):
        return f"a module that {forward} calls has a hook or a patch", "remove that"
    causes = "has other arguments, runs under saved-tensor hooks, or adds a tensor unlike x"
    return f"{forward} {causes}, or its input's class handles the activation", ""
