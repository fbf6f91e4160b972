"""`keep_when_compiled` puts our kernels into a compiled graph, as custom operators."""

import pytest

from ...support.layers import SHAPE, assert_same_step, ours, pair

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "affine"), [("float32", True), ("bfloat16", False)])
def test_opcheck(device, training, dtype, affine):
    x = torch.randn(4, 5, 3, 6, device=device).movedim(-1, 1).to(getattr(torch, dtype))
    weight, bias, mean, var = (torch.rand(6, device=device) + 0.5 for _ in range(4))
    parameters = [p.requires_grad_() if affine else None for p in (weight, bias)]
    statistics = (None, None) if training else (mean, var)
    arguments = x.requires_grad_(), *parameters, *statistics, 1e-5
    results = torch.library.opcheck(torch.ops.nbnorm.batch_norm, arguments)
    _, table = torch.ops.nbnorm.batch_norm(*arguments)
    arguments = torch.randn_like(x), x.detach(), table, training
    backward_results = torch.library.opcheck(torch.ops.nbnorm.batch_norm_backward, arguments)
    assert {*results.values(), *backward_results.values()} == {"SUCCESS"}


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}], ids=str
)
def test_a_compiled_layer_keeps_its_accuracy(device, options):
    torch.compiler.reset()
    layer, exact = pair(device, **options)
    ours.convert(layer, keep_when_compiled=True)
    model = torch.compile(
        torch.nn.Sequential(layer), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_same_step(model.eval(), exact.eval(), torch.randn(SHAPE, device=device))
    assert_same_step(model.train(), exact.train(), torch.randn(SHAPE, device=device) + 1e4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(model, exact, torch.randn(7, 6, 2, 9, device=device) + 1e4)


def test_export_still_gives_plain_batch_norm():
    layer, _ = pair()
    ours.convert(layer, keep_when_compiled=True)
    program = torch.export.export(layer.eval(), (torch.randn(SHAPE),))
    assert torch.ops.aten.batch_norm.default in [node.target for node in program.graph.nodes]


def test_a_momentum_that_changes_on_every_step():
    torch.compiler.reset()
    layer, exact = pair()
    ours.convert(layer, keep_when_compiled=True)
    model = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for count in range(12):  # more than Dynamo would recompile for
        layer.momentum = exact.momentum = 1 / (count + 2)
        assert_same_step(model, exact, torch.randn(SHAPE))


def test_the_operators_arguments_are_the_first_fields_of_the_records():
    from nbnorm.spec import NormSpec, Operands, Ranks
    from nbnorm.torch.ops.library import NORM
    from nbnorm.torch.ops.schema import pack, unpack

    names = tuple(argument.name for argument in NORM._schema.arguments)
    spec = NormSpec(*NormSpec._fields)._replace(ranks=Ranks(*Ranks._fields))
    assert pack(spec, Operands(*Operands._fields)) == names
    assert pack(*unpack(names)) == names


@pytest.mark.parametrize("training", [True, False])
def test_a_kept_layer_whose_result_is_unused(training):
    from ...support.compiling import Traced, block_with

    model = ours.convert(block_with("self.bn1(x)\nreturn x + 1"), keep_when_compiled=True)
    x = torch.randn(SHAPE)
    assert torch.equal(torch.compile(model.train(training), backend=Traced())(x), x + 1)
    assert model.bn1.num_batches_tracked == training
