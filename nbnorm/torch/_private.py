"""Every private name of torch's that we use, each with what stands in for it if it is gone.

A fallback is slower, or answers so that torch's own code runs. It never changes a result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial, reduce, wraps
from importlib import import_module
from inspect import getclosurevars, unwrap
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


# What is watching torch's calls.

in_func_transform = _find("_C._are_functorch_transforms_active", lambda: True)
in_jit_trace = _find("_C._is_tracing", torch.jit.is_tracing)
dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)

_HAS_DUAL_LEVEL = hasattr(forward_ad, "_current_level")
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_function_modes = _find("_C._len_torch_function_stack")
_function_mode_at = _find("_C._get_function_stack_at")


def in_forward_ad() -> bool:
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In torch 2.11 the public function is true under torch.compile as well."""
    if _HAS_EXPORTING_FLAG:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def only_the_default_device_mode() -> bool:
    """Is `torch.device`'s the one function mode that is active?"""
    if _function_modes is None or _function_mode_at is None or _function_modes() != 1:
        return False
    kind = type(_function_mode_at(0))
    return (kind.__module__, kind.__name__) == ("torch.utils._device", "DeviceContext")


# The pack and unpack hooks that are in force, or None. If nothing tells, they are a checkpoint's.
_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: (checkpoint, None))
saved_tensor_hooks = partial(_top_hooks, False)


def in_checkpoint() -> bool:
    """Do saved tensors go to a non-reentrant checkpoint?"""
    pack, _ = saved_tensor_hooks() or (None, None)
    return "checkpoint" in str(getattr(pack, "__module__", ""))


# Tensors.


def _refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except RuntimeError:
        return True
    return False


has_storage = _find("_C._has_storage", lambda tensor: not _refused(tensor.untyped_storage))
is_zero_tensor = _find(
    "Tensor._is_zerotensor", lambda tensor: _refused(tensor.data_ptr) or not tensor.data_ptr()
)

# What torch's compiled code calls. With cold caches the public spellings take several times longer.

_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
current_device = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_cuda = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
increment_versions = _find("_C._increment_version", torch.autograd.graph.increment_version)


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether its arguments are like these tensors in all but values and addresses."""
    if _TensorGuards is not None:
        try:
            return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        except TypeError:  # it takes other arguments now
            pass
    looks = list(map(_look, tensors))
    return lambda *others: None not in looks and list(map(_look, others)) == looks


def _look(t: Any) -> tuple[Any, ...] | None:
    if type(t) not in (Tensor, nn.Parameter):
        return None
    if t.layout is not torch.strided or t.is_nested or not has_storage(t):
        return None
    flags = t.requires_grad, t.is_inference(), t.is_neg(), is_zero_tensor(t)
    return type(t), t.dtype, t.device, t.shape, t.stride(), flags


# Autograd and the compiler.


def bare_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` less its preparations for torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def call_backward_directly(function: Any) -> None:
    """Spares each backward a Python method that only chooses between `backward` and `vjp`."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which would import all of dynamo."""
    return (_find("_disable_dynamo") or torch.compiler.disable)(function)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, likewise. Unmarked, the function is traced."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _no_inductor(*_: Any) -> Any:
    raise RuntimeError('backend="nbnorm" does not know this torch; use backend="inductor"')


Inductor = _find("_TorchCompileInductorWrapper", _no_inductor)  # of mode, options and dynamic
copy_all = _find("_foreach_copy_")  # without it, each copy is a launch of its own
DUAL_LEVEL_NODE = "_enter_dual_level"
ENTRY_POINT = "compile_fx"  # of Inductor, which its callers look up on each compilation
FUSER_METHODS = _find("ao.quantization.fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD", {})
QUANTIZED_CLASSES = _find(
    "ao.quantization.quantization_mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS", {}
)
leaves_of = _find("utils._pytree.tree_leaves", _no_inductor)
map_tensors = partial(_find("utils._pytree.tree_map_only", _no_inductor), Tensor)


def inductor_module() -> Any:
    """The one that has the `ENTRY_POINT`."""
    with suppress(ImportError):
        if hasattr(module := import_module("torch._inductor.compile_fx"), ENTRY_POINT):
            return module
    raise RuntimeError(
        f'patch_inductor does not know torch {torch.__version__}; use backend="nbnorm"'
    )


def in_ahead_of_time_compile() -> bool:
    return import_module("torch._inductor.virtualized").V.aot_compilation is True


def before_lowering(operator: Any, change: Callable[..., Sequence[Any]]) -> None:
    """Inductor then calls the operator on `change(*arguments)`."""
    with suppress(ImportError, AttributeError):
        lowering = import_module("torch._inductor.lowering")
        lowering.make_fallback(operator, warn=False)
        call = lowering.lowerings[operator]
        lowering.lowerings[operator] = wraps(call)(lambda *arguments: call(*change(*arguments)))


def ordered_like(model: Any, value: Any) -> Any:
    """One of Inductor's tensors, with its axes in the order in which the model's lie in memory."""
    with suppress(ImportError, AttributeError):
        ir = import_module("torch._inductor.ir")
        if ir.is_storage_and_layout(model):
            _, layout = ir.as_storage_and_layout(model, freeze=True)
            shapes = import_module("torch._inductor.virtualized").V.graph.sizevars.shape_env
            order = ir.get_stride_order(layout.stride, shapes)
            return ir.ExternKernel.require_stride_order(value, order)
    return value


def forget_compiled_code() -> None:
    """What Dynamo keeps in this process. Inductor's caches stay."""
    getattr(import_module("torch._dynamo"), "reset_code_caches", torch.compiler.reset)()


def more_recompilations(factor: int) -> Any:
    """Dynamo has one limit for a function, over all back ends."""
    config = import_module("torch._dynamo.config")
    names = "recompile_limit", "accumulated_recompile_limit"
    return config.patch({name: factor * getattr(config, name) for name in names})


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def backend_of(module: nn.Module) -> Any:
    """What compiles this very module: "inductor", another back end, or None if nothing does."""
    compiled = vars(module).get("_compiled_call_impl") or vars(module).get("forward")
    if not hasattr(compiled, "get_compiler_config"):
        return None
    if compiled.get_compiler_config() is not None:
        return "inductor"
    backend = getattr(getclosurevars(compiled).nonlocals.get("self"), "callback", "unknown")
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", backend)


def is_plain_fake(value: Any) -> bool:
    """Does it stand for a plain tensor in Dynamo's graph?"""
    kind = _find("_subclasses.FakeTensor")
    return type(value) is kind and value.layout is torch.strided and not value.is_nested


def real_input_of(node: Any) -> Any:
    """The value that an input of Dynamo's graph had when it was traced. None for other nodes."""
    return getattr(node.meta.get("grapharg"), "example", None)


def was_written(value: Any) -> bool:
    """Has this tensor been changed in place? For a fake one: anywhere in Dynamo's graph?"""
    return getattr(value, "_version", 1) > 0


def is_view(value: Any) -> bool:
    return getattr(value, "_base", None) is not None


def is_checkpoint_node(node: Any) -> bool:
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


# Process groups. Without the first three, a synchronised layer raises.


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def copy_the_world(name: str) -> None:
    """Registers a group with its ranks, backend and timeout. Every rank must call this.

    `new_group` would name it by a count of groups, which may differ between ranks, and change that
    count. torch destroys this one with the world, like any other.
    """
    c10d, world = torch.distributed.distributed_c10d, torch.distributed.group.WORLD
    backend, store = c10d._world.pg_map[world]
    timeout = c10d._get_default_timeout(backend)
    with suppress(AttributeError, IndexError):  # some backends, such as "fake", keep none
        timeout = world._get_backend(world._device_types[0]).options._timeout
    ranks = list(range(world.size()))
    options = {"timeout": timeout, "device_id": world.bound_device_id, "group_desc": name}
    group, _ = c10d._new_process_group_helper(
        world.size(), world.rank(), ranks, backend, store, name, **options
    )
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in ranks}


def functional_gather(own: Tensor, size: int, group_name: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(own, size, group_name))


def never_recomputed() -> AbstractContextManager[None]:
    """The compiler saves the results of what it traces inside, even in a checkpoint."""
    return _with_policy(torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE)


def never_recompute(node: Any) -> None:
    """`never_recomputed` for a node of Dynamo's graph."""
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def always_recomputed() -> AbstractContextManager[None]:
    """The backward computes the results of what is traced inside again, if it needs them."""
    return _with_policy(torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE)


@contextmanager
def _with_policy(policy: Any) -> Iterator[None]:
    mode = import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else []
    before = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - before):
        node.meta["recompute"] = policy


class CheckpointRun(NamedTuple):
    """One run of a non-reentrant checkpoint's function. Both dicts are free for our use."""

    shared: dict[str, Any]  # with the checkpoint's other runs
    own: dict[str, Any]


def checkpoint_run() -> CheckpointRun | None:
    """The innermost. None outside one, or if this torch keeps its state elsewhere."""
    if not in_checkpoint():
        return None
    pack, _ = saved_tensor_hooks()
    names = getclosurevars(unwrap(pack)).nonlocals
    frame = names["target_frame_ref"]() if "target_frame_ref" in names else names.get("frame")
    return None if frame is None else CheckpointRun(vars(frame), vars(pack))


# Modules.

BatchNormBase: Any = _find("nn.modules.batchnorm._BatchNorm", nn.BatchNorm2d.__base__)
CALL_IMPLEMENTATION = "_call_impl"
CALL_METHODS = ("__call__", CALL_IMPLEMENTATION)  # between `module(x)` and its forward
CHILDREN, BUFFER_TABLE = "_modules", "_buffers"
REGISTRIES = (CHILDREN, "_parameters", BUFFER_TABLE)  # where `Module.__getattr__` looks
PRE_HOOKS = "_forward_pre_hooks"
HOOKS = ("_forward_hooks", PRE_HOOKS, "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in HOOKS)  # in `torch.nn.modules.module`
CALL_OVERRIDES = ("forward", CALL_IMPLEMENTATION, "_compiled_call_impl")  # on an instance

MODULES_ARE_KNOWN = (  # or else nothing is fused
    {*REGISTRIES, *HOOKS} <= vars(nn.Module()).keys()
    and all(hasattr(nn.Module, name) for name in CALL_METHODS)
    and all(hasattr(nn.modules.module, name) for name in GLOBAL_HOOKS)
)

BUFFERS = "running_mean", "running_var", "num_batches_tracked"
INSTANCE_NORM_METHODS = (
    "_check_input_dim",
    "_get_no_batch_dim",
    "_handle_no_batch_input",
    "_apply_instance_norm",
)
_CHECKS_RANK = hasattr(BatchNormBase, "_check_input_dim")


def registered(layer: nn.Module) -> tuple[Any, ...] | None:
    """Weight, bias and `BUFFERS` without the slow `Module.__getattr__`, if that can be done."""
    try:
        parameters, buffers = layer._parameters, layer._buffers
        mean, var = buffers["running_mean"], buffers["running_var"]
        return parameters["weight"], parameters["bias"], mean, var, buffers["num_batches_tracked"]
    except (AttributeError, KeyError):  # pruning and sharding make plain attributes of them
        return None


def check_rank(layer: nn.Module, x: Tensor) -> bool:
    """Raises the layer's error for x's rank. False means that only its forward can tell."""
    if _CHECKS_RANK:
        layer._check_input_dim(x)
    return _CHECKS_RANK


def is_lazy(layer: nn.Module) -> bool:
    if "_initialize_hook" in vars(layer):
        return True
    return isinstance(layer, nn.modules.lazy.LazyModuleMixin) and layer.has_uninitialized_params()
