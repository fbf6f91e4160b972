"""Small random PyTorch programs round a few norms, and all that a run of one shows."""

import contextlib
import copy
import textwrap
from dataclasses import dataclass
from functools import partial

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CHANNELS = 4
TRACKED = "affine=True, track_running_stats=True"
NORMS = (
    *["nn.BatchNorm2d(4)"] * 4,
    "nn.BatchNorm2d(4, momentum=None)",
    "nn.BatchNorm2d(4, momentum=1.0, affine=False)",
    "nn.BatchNorm2d(4, track_running_stats=False)",
    "nn.BatchNorm2d(4).eval()",
    "nn.GroupNorm(2, 4)",
    "nn.GroupNorm(4, 4, affine=False)",
    "nn.InstanceNorm2d(4, affine=True)",
    f"nn.InstanceNorm2d(4, {TRACKED})",
    f"nn.InstanceNorm2d(4, {TRACKED}).eval()",
)
# The lines of a block's forward, in order. `h` is the norm's input.
INPUTS = ("h = x", "h = self.conv(x)", "h = x * 2", "h = self.conv(x).mT.contiguous().mT")
ADDS = (
    *[""] * 3,
    "y = y + x",
    "y = x + y",
    "y += x",
    "y = torch.add(x.contiguous(), y)",
    "y = y + x.mean(0)",
    "y = y + self.norm(x)",
    "y += self.conv(x)",
)
ACTIVATIONS = (
    *["y = F.relu(y)"] * 3,
    "y = self.relu_(y)",
    "y = F.relu6(y * 1)",
    "y = F.relu6(y)",
    "y = F.hardswish(y)",
    "y = F.leaky_relu(y, 0.2)",
    "y = F.leaky_relu(y, -0.2)",
    "y = F.leaky_relu(y, 0.0)",
    "y = F.silu(y, inplace=True)",
    "y = F.mish(y)",
    "y = F.gelu(y)",
    "",
)
ENDINGS = (*[""] * 6, "y = y * h", "y.mul_(2)", "h += self.conv(y)\ny = h.tanh()", "y = y + h")
# What the network does with a layer's buffer before or after the layer's block.
USES = (
    "kept.append({own}.clone())",
    "kept.append({own} * 2)",
    "x = x + {own}.sum()",
    "{other}.copy_({own})",
    "kept.append({own}.clone())\n{own}.zero_()",
    "{own}.add_(1)",
)
BUFFERS = "running_mean", "running_var", "num_batches_tracked"
CALLS = (
    *["x = {block}(x)"] * 4,
    "x = {block}({block}(x))",
    "x = checkpoint({block}, x, use_reentrant=False)",
    "x = checkpoint({block}, x, use_reentrant=True)",
)


def _widen(tensor):
    return tensor.detach().to(torch.complex128)


def _to_single(tensor):
    return tensor.detach().float() if tensor.is_floating_point() else tensor


def _to_double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


_hooks = torch.autograd.graph.saved_tensors_hooks
HOOKS = {
    None: contextlib.nullcontext,
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "floats in single": partial(_hooks, _to_single, _to_double),
    "all as floats": partial(_hooks, _widen, lambda tensor: tensor.real.clone()),
    "module hook": contextlib.nullcontext,
}


class Subclass(torch.Tensor):
    pass


@dataclass(frozen=True)
class Program:
    source: str  # it defines `Net`
    shapes: tuple  # of x in each step
    channels_last: tuple  # whether x is, and whether the weights are
    hooks: str | None
    forwards: int  # before each backward
    backward: str | None  # "plain", "twice" through a retained graph, or "penalty"
    non_finite: float | None  # dy, wherever y is 0 or 6
    autocast: bool  # then only dtypes and shapes are compared
    subclass: bool  # x is of a subclass of Tensor

    def __repr__(self):
        settings = {name: value for name, value in vars(self).items() if name != "source"}
        return f"{settings}\n{self.source}"

    def network(self, device, checkpoints=True):
        names = {"torch": torch, "nn": nn, "F": F}
        names["checkpoint"] = checkpoint if checkpoints else lambda block, x, **_: block(x)
        exec(self.source, names)
        torch.manual_seed(0)
        network = names["Net"]()
        for tensor in network.state_dict().values():
            if tensor.ndim == 1:
                tensor.uniform_(1, 3)
        if self.hooks == "module hook":
            network.b0.norm.register_forward_hook(lambda layer, inputs, y: y - 1)
        dtype = torch.float32 if self.autocast else torch.float64
        layout = torch.channels_last if self.channels_last[1] else torch.contiguous_format
        return network.to(device, dtype, memory_format=layout)

    def run(self, network, hooks=True):
        """What the network returns is compared at the end, when later steps may have spoilt it."""
        random, seen = torch.Generator().manual_seed(1), {}
        like = next(network.parameters())
        layout = torch.channels_last if self.channels_last[0] else torch.contiguous_format

        def normal(shape):
            return torch.randn(shape, generator=random).to(like, memory_format=layout)

        for step, shape in enumerate(self.shapes):
            leaves = [normal(shape).requires_grad_() for _ in range(self.forwards)]
            with (
                HOOKS[self.hooks if hooks else None](),
                torch.set_grad_enabled(self.backward is not None),
                torch.autocast(like.device.type, torch.bfloat16, enabled=self.autocast),
            ):
                ys, kept = zip(*(network(self._input(leaf)) for leaf in leaves), strict=True)
            network.zero_grad()
            if self.backward:
                self._differentiate(ys, [self._dy(y, normal(shape)) for y in ys], leaves)
            gradients = [self._gradient(tensor) for tensor in (*leaves, *network.parameters())]
            state = copy.deepcopy([*network.buffers()])
            seen[f"step {step}"] = {"y": ys, "kept": kept, "gradients": gradients, "buffers": state}
        return seen

    def _input(self, leaf):
        return (leaf + 1).as_subclass(Subclass) if self.subclass else leaf + 1

    def _gradient(self, tensor):
        """What only moves a fused ReLU's kink has no second derivative. torch gives it zeros."""
        absent = tensor.grad is None and self.backward == "penalty"
        return torch.zeros_like(tensor) if absent else tensor.grad

    def _dy(self, y, normal):
        if self.non_finite is not None:
            # Far down its tail, torch's GELU rounds to 0 and ours does not.
            normal = normal.masked_fill((y.abs() < 1e-9) | (y == 6), self.non_finite)
        return normal.to(y.dtype)

    def _differentiate(self, ys, dys, leaves):
        if self.backward == "penalty":
            # Each thread numbers its own nodes, and the numbers order checkpoints' second runs.
            with torch.autograd.set_multithreading_enabled(False):
                dxs = torch.autograd.grad(ys, leaves, dys, create_graph=True)
            sum(
                (dx * leaf).square().mean() for dx, leaf in zip(dxs, leaves, strict=True)
            ).backward()
            return
        if self.backward == "twice":
            torch.autograd.backward(ys, dys, retain_graph=True)
        torch.autograd.backward(ys, dys)


@st.composite
def programs(draw, compiled=False):
    """For `compiled`, only what `torch.compile` itself does as eager PyTorch does."""

    def pick(choices):
        return choices[draw(st.integers(0, len(choices) - 1))]

    norms = [pick(NORMS) for _ in range(pick((1, 2, 2, 3)))]
    # torch's backward reads the running statistics again, so a frozen layer's are left alone.
    tracking = [index for index, norm in enumerate(norms) if list(eval(norm).buffers())]
    written = [index for index in tracking if "eval" not in norms[index]]

    def use(index):
        if index not in written or pick((True, False)):
            return ""
        name = pick(BUFFERS)
        own, other = (f"self.b{each}.norm.{name}" for each in (index, pick(written)))
        return pick(USES).format(own=own, other=other)

    classes, lines = [], ["kept = []"]
    for index, norm in enumerate(norms):
        body = pick(INPUTS), "y = self.norm(h)", pick(ADDS), pick(ACTIVATIONS), pick(ENDINGS)
        children = {"norm": norm, "conv": "nn.Conv2d(4, 4, 1)", "relu_": "nn.ReLU(inplace=True)"}
        classes.append(_module(f"Block{index}", children, [*body, "return y"]))
        lines += use(index), pick(CALLS).format(block=f"self.b{index}"), use(index)
    blocks = {f"b{index}": f"Block{index}()" for index in range(len(norms))}
    classes.append(_module("Net", blocks, [*lines, "return x, kept"]))

    first = pick(((3, CHANNELS, 4, 4), (2, CHANNELS, 3, 5), (5, CHANNELS, 1, 7)))
    hooks = [name for name in HOOKS if not (compiled and name == "all as floats")]
    backward = pick(("plain", "plain", None, *(() if compiled else ("twice", "penalty"))))
    # Under CUDA autocast our group norm keeps x's dtype, and torch's does not.
    autocast = pick((False,) * 7 + (True,)) and not any("GroupNorm" in norm for norm in norms)
    return Program(
        source="\n".join(classes),
        shapes=(first, pick((first, first, first, (4, CHANNELS, 2, 6)))),
        channels_last=(pick((False, True)), pick((False, False, True))),
        hooks=None if autocast else pick((None, None, *hooks)),
        forwards=pick((1, 1, 2)),
        backward=backward,
        non_finite=None if backward == "penalty" else pick((None, torch.inf, torch.nan)),
        autocast=autocast,
        subclass=not compiled and pick((False,) * 5 + (True,)),
    )


def _module(name, children, lines):
    made = "".join(f"self.{child} = {source}\n" for child, source in children.items())
    forward = "".join(f"{line}\n" for line in lines if line)
    return (
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{textwrap.indent(made, 8 * ' ')}"
        f"    def forward(self, x):\n{textwrap.indent(forward, 8 * ' ')}"
    )
