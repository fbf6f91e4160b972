"""`report` says what ran and why, and leaves no trace."""

import copy
import cProfile
import random
import warnings

import numpy as np
import pytest

from ..support.blocks import Block, with_forward
from ..support.layers import SHAPE, Doubled, ours

torch = pytest.importorskip("torch")
nn = torch.nn


def asks_for_a_type(self, x):
    return self.act(self.bn1(x)) if isinstance(x, torch.Tensor) else x


def test_each_layer_has_its_outcome():
    hooked = Block()
    hooked.act.register_forward_hook(lambda *_: None)
    parts = Block(), with_forward(asks_for_a_type), hooked, Doubled(6), nn.GroupNorm(2, 6)
    model = ours.convert(nn.Sequential(*parts, nn.BatchNorm2d(6)), fuse=True)
    model.extend([nn.BatchNorm2d(6), ours.convert(Block())])
    report = ours.report(model, torch.randn(SHAPE))
    told = {name: each.fused or each.reason for name, each in report.layers.items()}
    assert told == {
        "0.bn1": "relu",
        "0.bn2": "add+relu",
        "1.bn1": "Custom.forward cannot be traced, as it uses `isinstance`",
        "1.bn2": "this forward did not call it",
        "2.bn1": "a module that Block.forward calls has a hook or a patch",
        "2.bn2": "a module that Block.forward calls has a hook or a patch",
        "3": "it has a forward of its own",
        "4": "group norm was not asked for",
        "5": "no activation that can be fused follows it in Sequential.forward",
        "6": "it is not converted",
        "7.bn1": "the model was converted without fusion",
        "7.bn2": "the model was converted without fusion",
    }
    text = " ".join(str(report).split())
    assert text.startswith(
        "Without torch.compile: BatchNorm2d: 8 of 10 on nbnorm 1 fused with relu"
    )
    assert 'such as layer "6": it is not converted' in text
    assert 'uses `isinstance`. Cure: torch.compile(model, backend="nbnorm").' in text


def test_a_synchronised_layer_that_keeps_its_name_is_marked():
    class Mine(nn.BatchNorm2d):
        pass

    model = ours.convert(nn.Sequential(Mine(6), nn.BatchNorm2d(6)), sync=True)
    layers = ours.report(model, torch.randn(SHAPE)).layers
    assert [each.kind for each in layers.values()] == ["Mine, synchronised", "SyncBatchNorm"]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.gain = 0, nn.Parameter(torch.ones(1))
        self.register_buffer("last", torch.zeros(1))
        self.register_buffer("grid", torch.zeros(1).expand(3))
        self.register_buffer("range", torch.zeros(0))

    def forward(self, x, fail=False):
        self.calls, self.last, self.seen = self.calls + 1, x.detach().sum(), True
        self.gain.data += random.random() + np.random.rand()
        self.range.resize_(2)
        if fail:
            raise KeyError
        return x * torch.rand_like(x)


def test_the_model_and_the_random_state_stay(device):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1, device=device).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model = ours.convert(nn.Sequential(Block(), Restless()).to(device), fuse=True)
    state, x = copy.deepcopy(model.state_dict()), torch.randn(SHAPE, device=device)
    seed()
    ours.report(model, x)
    with pytest.raises(KeyError):
        ours.report(model[1], x, fail=True)
    after = draws()
    seed()
    assert after == draws()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model[1].calls, hasattr(model[1], "seen")) == (0, False)


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match="lazy '0'; run the model first"):
        ours.report(nn.Sequential(nn.LazyBatchNorm2d()), torch.randn(SHAPE))


def test_convert_warns_only_if_it_takes_none():
    with pytest.warns(UserWarning, match="none of this model's 1 batch norm layers"):
        ours.convert(Doubled(6))
    with warnings.catch_warnings(action="error"):
        ours.convert(nn.Sequential(Doubled(6), nn.BatchNorm2d(6)))
        assert str(ours.report(ours.convert(nn.ReLU()), torch.ones(1))).endswith("no norm layers.")


def test_a_meta_parameter_and_plain_tensors_stay():
    class Keeping(nn.Module):
        def forward(self, x):
            self.total += 1
            self.history[0].add_(1)
            self.history.append(x)
            return x

    keeping = Keeping()
    keeping.total, keeping.history = torch.zeros(()), [torch.zeros(())]
    keeping.offloaded = nn.Parameter(torch.empty(4, device="meta"))
    model = ours.convert(nn.Sequential(keeping, Block()), fuse=True)
    assert ours.report(model, torch.randn(SHAPE)).layers["1.bn1"].fused == "relu"
    assert (keeping.total, keeping.history, model[1].bn1.num_batches_tracked) == (0, [0], 0)


def test_under_a_profiler():
    model = ours.convert(Block(), fuse=True)
    with cProfile.Profile():
        report = ours.report(model, torch.randn(SHAPE))
    assert report.layers["bn2"].fused == "add+relu"


def told(report, heading):
    (section,) = (each for title, each in report.sections.items() if heading in title)
    return [(each.ours, each.fused) for each in section.values()]


class Breaking(Block):
    def forward(self, x):
        y = self.act(self.bn1(x))
        torch._dynamo.graph_break()
        return torch.utils.checkpoint.checkpoint(self.bn2, y, use_reentrant=False)


def test_what_runs_when_compiled():
    parts = Block(), Breaking(), Breaking(), nn.Sequential(nn.InstanceNorm2d(6), nn.SiLU())
    model, x = ours.convert(nn.Sequential(*parts), fuse=True), torch.randn(SHAPE)
    model[2].bn1.eval()
    report = ours.report(model, x)
    plain = True, ""
    on_ours = [(True, "relu"), (True, "add+relu"), (True, "relu"), plain, (False, ""), plain]
    assert told(report, "nbnorm") == [*on_ours, (False, "")]
    assert "a graph break leaves it uncompiled" in str(report)
    assert told(report, "plain Inductor") == [(False, "")] * 7
    assert "Cure: call nbnorm.torch.patch_inductor() first." in " ".join(str(report).split())

    model = nn.Sequential(nn.BatchNorm2d(6), nn.ReLU())
    assert "0 of 1 on nbnorm" in str(ours.report(torch.compile(ours.convert(model)), x))
    assert not ours.report(torch.compile(model), x).layers["0"].ours
    with ours.patch_inductor():
        assert ours.report(torch.compile(model), x).layers["0"].fused == "relu"
    kept = ours.report(ours.convert(model, keep_when_compiled=True), x)
    assert (told(kept, "nbnorm"), told(kept, "plain Inductor")) == ([(True, "relu")], [plain])


def test_the_back_end_is_a_cure_only_where_it_works():
    model, x = ours.convert(with_forward(asks_for_a_type), fuse=True), torch.randn(SHAPE)
    assert "backend" in ours.report(model, x).layers["bn1"].cure
    assert ours.report(model.eval(), x).layers["bn1"].cure == ""


def test_norms_that_we_do_not_have():
    class WanRMS_norm(nn.Module):
        def forward(self, x):
            return nn.functional.normalize(x, dim=1)

    class ConvNormAct(nn.Sequential):
        pass

    model = nn.Sequential(ConvNormAct(nn.Conv2d(6, 6, 1), nn.LayerNorm(3)), WanRMS_norm())
    report = ours.report(model, torch.randn(SHAPE))
    assert [each.kind for each in report.layers.values()] == ["LayerNorm", "WanRMS_norm"]
    assert str(report).count("nbnorm has only batch, group and instance norm") == 6
    with pytest.warns(UserWarning, match=r"none of this model's 2 norm layers \(LayerNorm, Wan"):
        ours.convert(model)
    with pytest.warns(UserWarning, match=r'\(GroupNorm\): pass norms="all"'):
        ours.convert(nn.GroupNorm(2, 6))


def test_a_compiled_child_and_another_back_end():
    from nbnorm.torch.compiler import backend

    def layer(**options):
        block = ours.convert(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()), fuse=True)
        return torch.compile(block, **options)

    model = nn.Sequential(layer(), layer(backend="aot_eager"), layer(backend=backend))
    outcomes = ours.report(model, x := torch.randn(SHAPE)).layers.values()
    assert [each.ours for each in outcomes] == [False, False, True]
    assert ["patch_inductor" in each.cure for each in outcomes] == [True, False, False]
    assert not ours.report(model[1], x).layers["0"].ours


def test_monais_meta_tensor():
    x = pytest.importorskip("monai.data").MetaTensor(torch.randn(SHAPE))
    model = ours.convert(nn.Sequential(nn.Conv2d(6, 6, 1), nn.InstanceNorm2d(6)), norms="all")
    eager, compiled, _ = (each["1"] for each in ours.report(model, x).sections.values())
    assert eager.ours
    assert compiled.ours or "as_tensor" in compiled.cure
