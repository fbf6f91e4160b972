"""Each norm as four passes over the tensor, which the GPU and the CPU both offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from .dtypes import ABSENT, BYTE, Dtype
from .errors import BackendError
from .formulas import batch_norm, group_norm
from .formulas.activations import IDENTITY, NO_ACTIVATION
from .formulas.group_norm import GroupBackwardParams, Groups, GroupTrainParams
from .formulas.intrinsics import Fused
from .formulas.structs import (
    STATISTICS_ROWS,
    Address,
    BackwardParams,
    Coefficients,
    Fusion,
    InferParams,
    Moments,
    Parameter,
    Partials,
    Running,
    StatsPtr,
    Sums,
    TrainParams,
)
from .jobs import Backward, Forward, statistics_pitch
from .pipeline.plan import PlanBuilder
from .tensor.array import Array
from .tensor.layout import ReductionView, row_major

Finalizer = Callable[..., Coefficients]
Tensors = tuple[Address, ...]  # a kernel's first arguments

NO_FUSION = Fusion(*NO_ACTIVATION, 0, 0, StatsPtr(0, 0))
MASK = "mask"  # the reserve that a forward leaves after a residual: see `Fusion.sign_mask`
NOT_GIVEN = Parameter(0, ABSENT)


class Terms(NamedTuple):
    """How many the backward of groups leaves for each channel's dweight and dbias."""

    parts: int
    run: int = 1  # in each part: see `Partials`


class Passes(ABC):
    """Adds launches for tensors of one layout to a plan."""

    partials_dtype: Dtype  # of the fields of the records in a `Partials`

    def __init__(self, plan: PlanBuilder, view: ReductionView) -> None:
        self.plan, self.view = plan, view

    def forward(self, job: Forward) -> None:
        x, y, fusion = job.x.address, job.y.address, self.forward_fusion(job)
        if not job.training:
            self.normalize(x, y, self.each_channel(batch_norm.infer, infer_params(job)), fusion)
        elif self.view.groups:
            self._train_groups(job, fusion)
        elif not self._persistent("forward", (x, y), fusion, params := train_params(job)):
            self.normalize(x, y, self.finalize(batch_norm.train, self.moments(x), params), fusion)
        self.count_batch(job)

    def backward(self, job: Backward) -> None:
        x, dy, dx, saved = job.x.address, job.dy.address, job.dx.address, job.statistics.table
        fusion, params = backward_fusion(job), backward_params(job)
        if self.view.groups:
            self._differentiate_groups(job, fusion, params)
            return
        if job.training and self._persistent("backward", (x, dy, dx), fusion, params):
            return
        if job.training or job.dweight is not None or job.dbias is not None:
            partials = self.gradient_sums(x, dy, saved.address, fusion)
            coefficients = self.finalize(batch_norm.differentiate, partials, params)
        if job.training:
            self.input_gradient(x, dy, dx, coefficients, fusion)
        elif fusion is not NO_FUSION:
            scales = self.each_channel(batch_norm.differentiate_frozen_fused, saved)
            self.input_gradient(x, dy, dx, scales, fusion)
        else:  # x is not even read
            self.normalize(dy, dx, self.each_channel(batch_norm.differentiate_frozen, saved))

    def forward_fusion(self, job: Forward) -> Fusion:
        """It allocates the sign mask, if there is to be one."""
        mask = None
        if job.residual is not None and job.activation.kind != IDENTITY:
            # The GPU's mask has a byte for every 16 of x, in whole words; the CPU's is denser.
            nbytes = 4 * -(-job.view.working.span[1] // 64)
            mask = self.plan.temporary(row_major((nbytes,), BYTE), MASK)
        return _fusion(job, job.residual, mask)

    def _train_groups(self, job: Forward, fusion: Fusion) -> None:
        x, y, view = job.x.address, job.y.address, self.view
        params = GroupTrainParams(train_params(job), _groups(view))
        if not self._persistent("forward", (x, y), fusion, params.training):
            self.finalize(group_norm.train_group, self._pooled(self.moments(x)), params.training)
            coefficients = self._each(group_norm.train_instance, view.instances, params)
            self.normalize(x, y, coefficients, fusion)
        if job.running_mean is not None:
            self.each_channel(group_norm.track_instances, params)

    def _differentiate_groups(self, job: Backward, fusion: Fusion, params: BackwardParams) -> None:
        tensors, terms = (job.x.address, job.dy.address, job.dx.address), None
        if job.dweight is not None or job.dbias is not None:
            parts, run = self._terms(fusion)
            terms = self.partials(Sums, parts, self.view.channels, run)
            params = params._replace(terms=terms.address)
        if not self._persistent("backward", tensors, fusion, params):
            self._differentiate_instances(*tensors, fusion, params)
        if terms is not None:
            self.finalize(group_norm.sum_over_samples, terms, params)

    def _differentiate_instances(
        self, x: Address, dy: Address, dx: Address, fusion: Fusion, gradients: BackwardParams
    ) -> None:
        view = self.view
        pitch = statistics_pitch(view.instances) * view.working.dtype.acc.itemsize
        table = StatsPtr(self.plan.scratch(STATISTICS_ROWS * pitch), pitch)
        fusion, weighted = fusion._replace(saved=table), self.partials(Sums, 1, view.instances)
        params = GroupBackwardParams(gradients, _groups(view), table, weighted.address, 0)
        self._each(group_norm.recall_instance, view.instances, params)
        partials = self.gradient_sums(x, dy, table.address, fusion)
        self.finalize(group_norm.weigh_instance, partials, params)
        by_group = self.finalize(group_norm.differentiate_group, self._pooled(weighted), gradients)
        params = params._replace(coefficients=by_group)
        by_instance = self._each(group_norm.differentiate_instance, view.instances, params)
        self.input_gradient(x, dy, dx, by_instance, fusion)

    def partials(self, record: Any, parts: int, channels: int, run: int = 1) -> Partials:
        nbytes = parts * channels * run * len(record._fields) * self.partials_dtype.itemsize
        return Partials(self.plan.scratch(nbytes), parts, channels, run)

    def _pooled(self, instances: Partials) -> Partials:
        size = self.view.group_size
        return instances._replace(channels=instances.channels // size, run=size)

    def count_batch(self, job: Forward) -> None:
        """With momentum=None every channel reads the counter, so a last launch raises it."""
        if job.counter is not None and job.momentum is None:
            self._each(batch_norm.count_batch, 1, job.counter.address)

    def moments(self, x: Address) -> Partials:
        return self._reduce("moments", Moments, (x,), NO_FUSION)

    def gradient_sums(
        self, x: Address, dy: Address, means: Address, fusion: Fusion = NO_FUSION
    ) -> Partials:
        return self._reduce("gradient_sums", Sums, (x, dy), fusion, means, fusion)

    def normalize(
        self, x: Address, y: Address, coefficients: Address, fusion: Fusion = NO_FUSION
    ) -> None:
        self._pass("normalize", (x, y), fusion, coefficients, fusion)

    def input_gradient(
        self,
        x: Address,
        dy: Address,
        dx: Address,
        coefficients: Address,
        fusion: Fusion = NO_FUSION,
    ) -> None:
        self._pass("input_gradient", (x, dy, dx), fusion, coefficients, fusion)

    def each_channel(self, finalizer: Finalizer, params: Any) -> Address:
        """Run a finalizer that needs no reduction. Returns its coefficients."""
        return self._each(finalizer, self.view.channels, params)

    @abstractmethod
    def finalize(self, finalizer: Finalizer, partials: Partials, params: Any) -> Address:
        """Merge each channel's partials and run `finalizer` on the total, for coefficients."""

    @abstractmethod
    def _each(self, finalizer: Finalizer, count: int, params: Any) -> Address:
        """`each_channel`, for the first `count`."""

    @abstractmethod
    def _reduce(
        self, name: str, record: Any, tensors: Tensors, fusion: Fusion, *inputs: Any
    ) -> Partials:
        """`_pass`, with room for the partial `record`s that the kernel leaves."""

    @abstractmethod
    def _pass(self, name: str, tensors: Tensors, fusion: Fusion, *arguments: Any) -> None:
        """Launch one of the four passes."""

    def _persistent(self, name: str, tensors: Tensors, fusion: Fusion, params: Any) -> bool:
        """Launch one kernel that is all of training's "forward" or "backward", if there is one."""
        return False

    def _terms(self, fusion: Fusion) -> Terms:
        return Terms(self.view.samples)


def fused_by(fusion: Fusion) -> Fused:
    return "residual" if fusion.residual else "plain" if fusion.kind == IDENTITY else "activation"


def backward_fusion(job: Backward) -> Fusion:
    if job.dresidual is not None and job.activation.kind != IDENTITY and not job.reserve:
        raise BackendError("after a residual and an activation, the backward needs its own forward")
    return _fusion(job, job.dresidual, job.reserve.get(MASK))


def _fusion(job: Forward | Backward, residual: Array | None, mask: Array | None) -> Fusion:
    if residual is None and job.activation.kind == IDENTITY:
        return NO_FUSION
    addresses = residual.address if residual else 0, mask.address if mask else 0
    return Fusion(*job.activation, *addresses, job.statistics.table)


def _groups(view: ReductionView) -> Groups:
    return Groups(view.samples, view.channels, view.group_size)


def train_params(job: Forward) -> TrainParams:
    count = job.view.count
    running = running_params(
        job, 0.0 if job.running_var is None else 1 / (count - job.running_ddof)
    )
    weight, bias = parameter_of(job.weight), parameter_of(job.bias)
    return TrainParams(weight, bias, job.statistics.table, running, 1 / (count - job.ddof), job.eps)


def running_params(job: Forward, inv_dof: float) -> Running:
    address = job.counter.address if job.counter else 0
    return Running(
        parameter_of(job.running_mean),
        parameter_of(job.running_var),
        inv_dof,
        job.momentum or 0.0,
        counter=address if job.momentum is None else 0,
        tally=0 if job.momentum is None else address,
    )


def infer_params(job: Forward) -> InferParams:
    weight, bias = parameter_of(job.weight), parameter_of(job.bias)
    mean, variance = parameter_of(job.running_mean), parameter_of(job.running_var)
    return InferParams(weight, bias, job.statistics.table, mean, variance, job.eps)


def backward_params(job: Backward) -> BackwardParams:
    count = job.view.count
    inv_dof = 1 / (count - job.ddof) if job.training else 0.0
    dweight, dbias = parameter_of(job.dweight), parameter_of(job.dbias)
    return BackwardParams(dweight, dbias, job.statistics.table, 1 / count, inv_dof)


def parameter_of(array: Array | None) -> Parameter:
    return NOT_GIVEN if array is None else Parameter(array.address, array.layout.dtype.code)
