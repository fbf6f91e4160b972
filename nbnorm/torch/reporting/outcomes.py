"""`report`: what ran for each norm layer of a model, and why it was not more."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

from .. import classes
from ..foreign import Activating
from ..fusion.forward import FusedTrace, fusion_of
from .dry_run import Run, dry_run

COMPILE = 'torch.compile(model, backend="nbnorm")'


class Outcome(NamedTuple):
    kind: str  # the layer's class
    ours: bool  # it ran on our kernels
    fused: str  # with what, as `fusions` says it
    reason: str  # why it is not on them, or not fused
    cure: str


@dataclass(frozen=True)
class Report:
    """Print it."""

    layers: dict[str, Outcome]  # by name

    def __str__(self) -> str:
        counts = Counter(self.layers.values())
        examples = {outcome: name for name, outcome in reversed(self.layers.items())}
        ordered = sorted(counts, key=lambda each: (each.kind, not each.fused, -counts[each]))
        lines = []
        for kind, group in groupby(ordered, lambda each: each.kind):
            outcomes = list(group)
            ours = sum(counts[each] for each in outcomes if each.ours)
            lines.append(f"{kind}: {ours} of {sum(map(counts.__getitem__, outcomes))} on nbnorm")
            for each in outcomes:
                text = f"{counts[each]} {_described(each, examples[each] or 'the model')}"
                lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join(lines) or "The model has no norm layers."

    __repr__ = __str__  # for a notebook


def report(model: nn.Module, *inputs: Any, **keywords: Any) -> Report:
    """Run `model(*inputs, **keywords)` once, uncompiled, and tell what each norm layer did.

    The model's tensors and attributes and the random state are left as they were.

    Example:
        >>> import torch
        >>> from nbnorm.torch import convert
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> print(report(convert(model, fuse=True), torch.randn(4, 8, 5, 5)))
        BatchNorm2d: 1 of 1 on nbnorm
          1 fused with relu
    """
    classes.check_model(model)
    layers = {name: m for name, m in model.named_modules() if classes.apparent_norm(m)}
    runs, outcomes = dry_run(model, layers.values(), lambda: model(*inputs, **keywords)), {}
    for name, layer in layers.items():
        kind, run = type(layer).__name__, runs.get(layer)
        if run is None or not run.ours:
            outcomes[name] = Outcome(kind, False, "", *_why_not_ours(layer, run))
        elif run.detail:
            outcomes[name] = Outcome(kind, True, run.detail, "", "")
        else:
            outcomes[name] = Outcome(kind, True, "", *_why_not_fused(model, name))
    return Report(outcomes)


def _described(outcome: Outcome, example: str) -> str:
    if outcome.fused:
        return f"fused with {outcome.fused}"
    state = "not fused" if outcome.ours else "not on nbnorm"
    cure = f" Cure: {outcome.cure}." if outcome.cure else ""
    return f"{state}, such as {example}: {outcome.reason}.{cure}"


def _why_not_ours(layer: nn.Module, run: Run | None) -> tuple[str, str]:
    if run is None:
        return "this forward did not call it", ""
    norm = classes.apparent_norm(layer)
    if obstacle := classes.obstacle(layer):
        return f"it {obstacle}", f"{COMPILE}, if it calls F.{norm}_norm"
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
    if isinstance(layer, nn.SyncBatchNorm):
        return "a SyncBatchNorm is never fused", ""
    parent = model.get_submodule(path)
    if isinstance(layer, Activating):
        parent, own_name = layer, ""
    forward = f"{type(parent).__name__}.forward"
    if isinstance(parent, nn.ModuleList | nn.ModuleDict):
        return f"it is called out of a {type(parent).__name__}", COMPILE
    in_use = fusion_of(parent)
    fusion = in_use or FusedTrace(parent)
    if fusion.obstacle:
        return f"{forward} cannot be traced, as {fusion.obstacle}", COMPILE
    if own_name not in fusion.fused:
        return f"no activation that can be fused follows it in {forward}", ""
    if in_use is None and "forward" in vars(parent):
        return f"{forward} is wrapped", "convert the model before you wrap it"
    if in_use is None:
        return "the model was converted without fusion", "convert it with fuse=True"
    if not fusion.unobserved(parent):
        return f"a module that {forward} calls has a hook or a patch", "remove that"
    return (
        f"{forward} has other arguments, runs under saved-tensor hooks, or adds a tensor unlike x",
        COMPILE,
    )
