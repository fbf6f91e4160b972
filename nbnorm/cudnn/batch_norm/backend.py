"""cuDNN as a back end: which jobs it takes, and in which mode."""

from typing import Literal, get_args

from ...kernels import checks
from ...kernels.dtypes import FLOAT32, FLOAT64
from ...kernels.errors import BackendError
from ...kernels.formulas.activations import PIECEWISE_LINEAR, SILU
from ...kernels.jobs import Backward, Forward
from ...kernels.pipeline.plan import PlanBuilder
from ...kernels.tensor.array import Array
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import ReductionView
from ...protocol import Backend, current_arch, require_gpu
from ..buffers import ALIGNMENT
from ..library import INSTALL, load
from . import binding, calls, depthwise, graph
from .calls import Setting
from .instances import batches_of

Mode = Literal["auto", "spatial", "persistent", "per-activation", "graph"]
FIRST_TO_NEED_SM_75 = 91100  # cuDNN 9.11
MODES = get_args(Mode)


class CudnnBackend(Backend):
    """Stands for "cudnn" in `backend=`, with options.

    Args:
        mode: one of cuDNN's, or "auto": per-activation where only the outermost axis is reduced,
            persistent for other channels-last data, and spatial for the rest. "graph" takes the
            engines of cuDNN's graph API, which it compiles for each new shape. Instance norm
            takes "auto", "spatial" and "persistent".
        check_overflow: persistent mode can overflow on large finite input. If this is set, each
            call waits for the device, and raises BackendError if that happened.
    """

    name = "cudnn"
    peer = True
    takes_instances = True
    takes_depthwise = True
    reserve = ("cudnn_reserve", "cudnn_mask", "fused_y", *depthwise.RESERVE)

    def __init__(self, mode: Mode = "auto", check_overflow: bool = False) -> None:
        checks.one_of(mode, "mode", MODES)
        self.mode, self.check_overflow = mode, checks.flag(check_overflow, "check_overflow")

    def __repr__(self) -> str:
        return f"nbnorm.cudnn.Backend(mode={self.mode!r}, check_overflow={self.check_overflow})"

    def require(self) -> None:
        try:
            require_gpu()
        except BackendError as error:
            raise BackendError(f"it needs CuPy, a GPU and cuDNN 9: {INSTALL}") from error
        if load().version >= FIRST_TO_NEED_SM_75:
            current_arch()

    def versions(self) -> dict[str, str]:
        version = load().version
        return {"cuDNN": f"{version // 10000}.{version % 10000 // 100}.{version % 100}"}

    def admit(self, view: ReductionView, training: bool, fused: bool = False) -> None:
        """Raise BackendError past a limit of size, and for an instance norm that it cannot do."""
        if view.groups is not None:
            _check_for_instances(self.mode, fused)
        view = batches_of(view).view
        binding.admit(view, binding.MODES[self._mode(view, fused)], training)

    def forward(self, plan: PlanBuilder, job: Forward) -> None:
        if job.convolution:
            depthwise.forward(self, plan, job, job.convolution)
            return
        self.admit(job.view, job.training, job.fused)
        if self.mode == "graph":
            self._setting(job, job.residual)  # so that it refuses while planning
        plan.call(self._forward, job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        if job.convolution:
            depthwise.backward(self, plan, job, job.convolution)
            return
        self.admit(job.view, job.training, job.fused)
        if not job.training:
            raise BackendError(
                "cuDNN has no backward for inference; pass backend='cuda' or ('cudnn', 'cuda')"
            )
        if self.mode == "graph":
            fusion = self._setting(job, job.dresidual).fusion
            if (
                graph.computation(job.view, "backward", fusion).masked
                and "cudnn_mask" not in job.reserve
            ):
                raise BackendError("this backward needs the ReLU mask of graph mode's own forward")
        plan.call(self._backward, job)

    def _forward(self, ctx: ExecutionContext, job: Forward) -> dict[str, Array]:
        with ctx.computing():
            return calls.forward(ctx, job, self._setting(job, job.residual))

    def _backward(self, ctx: ExecutionContext, job: Backward) -> None:
        with ctx.computing():
            calls.backward(ctx, job, self._setting(job, job.dresidual))

    def _setting(self, job: Forward | Backward, residual: Array | None) -> Setting:
        """Raises BackendError if cuDNN has none for the job."""
        if job.training and job.ddof:
            raise BackendError(f"cuDNN normalizes with ddof=0 only, got {job.ddof}; use 'cuda'")
        mode = self._mode(batches_of(job.view).view, job.fused)
        if mode == "per-activation" and job.view.inner > 1:
            raise BackendError("per-activation mode needs the channel axes innermost in memory")
        fusion = binding.PLAIN
        if mode == "graph":
            _check_for_graph(job)
            fusion = _graph_fusion(job, residual)
        elif job.fused:
            _check_fusable(job, mode)
            fusion = binding.ADD_RELU if residual else binding.RELU
        checked = self.check_overflow and mode == "persistent" and job.training
        return Setting(binding.MODES[mode], fusion, checked)

    def _mode(self, view: ReductionView, fused: bool) -> str:
        if self.mode != "auto":
            return self.mode
        if fused:
            return "persistent"
        if view.inner > 1:
            return "spatial"
        only_the_batch = len(view.channel_shape) == len(view.working.shape) - 1
        return "per-activation" if only_the_batch else "persistent"


def _check_for_instances(mode: str, fused: bool) -> None:
    if fused:
        raise BackendError("cuDNN fuses no activation or residual into instance norm; use 'cuda'")
    if mode in ("per-activation", "graph"):
        raise BackendError(
            f"{mode} mode takes batch norm only; for instance norm use mode='auto', 'spatial' or "
            "'persistent', or 'cuda'"
        )


def _check_fusable(job: Forward | Backward, mode: str) -> None:
    relu = job.activation == (PIECEWISE_LINEAR, 0)
    if not (relu and job.training and mode == "persistent" and job.view.inner == 1):
        raise BackendError(
            "cuDNN fuses only ReLU, with or without a residual, in training on channels-last data "
            "in persistent mode; use 'cuda'"
        )


def _check_for_graph(job: Forward | Backward) -> None:
    """cuDNN offers no engine for these, and does not say why."""
    dtype, channels = job.view.working.dtype, job.view.channels
    cure = "use another mode, or 'cuda'"
    if not job.training:
        raise BackendError(f"cuDNN's graph API has no engine for inference; {cure}")
    if dtype is FLOAT64:
        raise BackendError(f"cuDNN's graph API has no engine for float64; {cure}")
    if channels % (vector := ALIGNMENT // dtype.itemsize):
        raise BackendError(
            f"cuDNN's graph API needs a multiple of {vector} channels in {dtype.name}, "
            f"got {channels}; {cure}"
        )


def _graph_fusion(job: Forward | Backward, residual: Array | None) -> int:
    view = job.view
    if not job.fused:
        return binding.PLAIN
    if job.activation == (PIECEWISE_LINEAR, 0):
        fusion = binding.ADD_RELU if residual else binding.RELU
        # cuDNN 9.19 takes such a mask in float32, and its gradients are then wrong.
        if view.channels % 8 and graph.computation(view, "forward", fusion).masked:
            raise BackendError(
                "cuDNN's graph API needs a multiple of 8 channels for its ReLU mask, "
                f"got {view.channels}; use 'cuda'"
            )
        return fusion
    if job.activation.kind != SILU or view.inner > 1:
        raise BackendError(
            "cuDNN's graph API fuses only ReLU, with or without a residual, and SiLU on "
            "channels-last data; use 'cuda'"
        )
    if view.working.dtype is not FLOAT32:
        raise BackendError(
            "cuDNN's graph API rounds SiLU's gradient to 16 bits before it sums dweight and dbias, "
            "which then miss the tolerance; use float32, or 'cuda'"
        )
    return binding.SILU
