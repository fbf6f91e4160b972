"""`fuzz_module` judges a torch module's forward, gradients and running statistics."""

import pytest

from nbnorm.testing import ParityError, Problem, fuzz, fuzz_module, replay

from ..support import long_run

torch = pytest.importorskip("torch")
nn = torch.nn
SMALL = {"max_size": 2000, "examples": 80, "seed": 0}
EVERYTHING = {"y", "dx", "dweight", "dbias", "running_mean", "running_var"}


def judged(report):
    return set(report.accuracy["module", "float32"].worst) - {"num_batches_tracked"}


class FromATextbook(nn.Module):
    """It has other names and shapes for its state, and binds new tensors to them."""

    def __init__(self, channels):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.ones(1, channels, 1, 1)) for _ in range(2))
        self.moving_mean, self.moving_var = torch.ones(2, 1, channels, 1, 1)
        self.eps, self.momentum = 1e-5, 0.1

    def forward(self, x):
        mean, var = self.moving_mean, self.moving_var
        if self.training:
            var, mean = self.moments(x)
            self.moving_mean = torch.lerp(self.moving_mean, mean.detach(), self.momentum)
            self.moving_var = torch.lerp(self.moving_var, var.detach(), self.momentum)
        return (x - mean) / (var + self.eps).sqrt() * self.gamma + self.beta

    def moments(self, x):
        mean = x.mean((0, 2, 3), keepdim=True)
        return (x - mean).square().mean((0, 2, 3), keepdim=True), mean


class DetachesItsStatistics(FromATextbook):
    def moments(self, x):
        return super().moments(x.detach())


class CountsLate(nn.BatchNorm2d):
    def forward(self, x):
        self.num_batches_tracked += self.training and self.momentum is None
        y = super().forward(x)
        self.num_batches_tracked -= int(self.training and self.momentum is None)
        return y


class UpdatesInEvaluation(nn.BatchNorm2d):
    def forward(self, x):
        if not self.training:
            self.running_mean = self.running_mean.lerp(x.detach().mean((0, 2, 3)), 0.1)
        return super().forward(x)


class DoesNothingInEvaluation(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x) if self.training else x + 0 * (self.weight + self.bias).sum()


class ForgetsItsBiasWithoutGradients(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) - self.bias[:, None, None] * (not torch.is_grad_enabled())


def frozen(channels):
    return nn.BatchNorm2d(channels).requires_grad_(False)


def tracking_instance_norm(channels):
    return nn.InstanceNorm2d(channels, affine=True, track_running_stats=True)


@pytest.mark.parametrize(
    ("factory", "options", "results"),
    [
        (nn.BatchNorm1d, {"ranks": (2, 3)}, EVERYTHING),
        (lambda c: nn.BatchNorm2d(c, affine=False, track_running_stats=False), {}, {"y", "dx"}),
        (nn.GroupNorm, {"norm": "group"}, {"y", "dx", "dweight", "dbias"}),
        (nn.InstanceNorm2d, {"norm": "instance"}, {"y", "dx"}),
        (tracking_instance_norm, {"norm": "instance"}, EVERYTHING),
        (FromATextbook, {"running_ddof": 0}, EVERYTHING),
        (frozen, {}, EVERYTHING),
    ],
    ids=["batch", "bare", "group", "instance", "tracking", "textbook", "frozen"],
)
def test_an_honest_module_passes_in_all_that_it_has(factory, options, results):
    assert judged(fuzz_module(factory, **options, **SMALL)) == results


def test_our_own_module_keeps_the_strict_tolerance():
    import nbnorm.torch

    assert judged(fuzz_module(nbnorm.torch.BatchNorm2d, strict=True, **SMALL)) == EVERYTHING


@pytest.mark.parametrize(
    ("factory", "options", "expected"),
    [
        (FromATextbook, {}, "running_var matches the n variance"),
        (DetachesItsStatistics, {"running_ddof": 0}, "takes the mean and variance for constants"),
        (CountsLate, {}, "momentum=None"),
        (UpdatesInEvaluation, {}, "training=False"),
        (DoesNothingInEvaluation, {"norm": "group"}, "module.eval() fails"),
        (ForgetsItsBiasWithoutGradients, {}, "module under no_grad fails"),
    ],
)
def test_a_broken_module_is_caught_under_every_seed(factory, options, expected):
    for seed in range(10 if long_run() else 3):
        with pytest.raises(ParityError) as failure:
            fuzz_module(factory, **options, max_size=2000, seed=seed)
    assert expected in str(failure.value)
    with pytest.raises(ParityError) as again:
        exec(failure.value.finding.script, {})
    assert again.value.finding.detail == failure.value.finding.detail


@pytest.mark.parametrize(
    ("factory", "kind", "cause"),
    [
        (nn.BatchNorm2d(3), TypeError, "got an instance of BatchNorm2d"),
        (lambda channels: channels, TypeError, "must make a torch module, got int"),
        (lambda c: nn.Sequential(nn.BatchNorm2d(c)), ValueError, "0.weight"),
    ],
)
def test_a_factory_that_cannot_be_used(factory, kind, cause):
    with pytest.raises(kind, match=cause):
        fuzz_module(factory)


def test_a_module_is_no_function():
    with pytest.raises(ParityError, match=r"interface check: it must take \(x, weight, bias, eps"):
        fuzz(nn.BatchNorm2d(3))


def test_where_torchs_instance_norm_is_wrong_ours_is_not():
    import nbnorm.torch

    problem = Problem((1, 3, 4, 5), layout="channels_last", norm="instance", running=False)
    report = replay(problem, module=lambda c: nbnorm.torch.InstanceNorm2d(c, affine=True))
    assert "dx" in judged(report)


def test_replay_takes_a_module_or_functions():
    with pytest.raises(ValueError, match="module must not be given together with functions"):
        replay(Problem((4, 3)), lambda x, *_: x, module=nn.BatchNorm1d)
