"""timm's and torchvision's own ResNets, converted and fused, against themselves in float64."""

import copy

import pytest

import nbnorm

from ...support.layers import operators
from ...support.models import import_torchvision

torch = pytest.importorskip("torch")
nn, ours = torch.nn, nbnorm.torch
pytestmark = pytest.mark.filterwarnings("error:torch's batch norm ran")

PRETRAINED = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def torchvision():
    return import_torchvision()


@pytest.fixture(scope="module")
def timm(torchvision):
    return pytest.importorskip("timm")


@pytest.fixture(scope="module")
def pretrained(timm):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        weights = hf_hub_download(PRETRAINED, "model.safetensors", etag_timeout=10)
    except LocalEntryNotFoundError as error:
        pytest.skip(f"needs {PRETRAINED}, and the hub cannot be reached: {error}")
    name = PRETRAINED.removeprefix("timm/")
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": weights})


def every_chain(model):
    """A block's last layer comes before the add. A shortcut's has nothing after it."""
    chains = {"bn1": "relu"}
    for name, block in model.named_modules():
        if hasattr(block, "bn2"):
            layers = [layer for layer in ("bn1", "bn2", "bn3") if hasattr(block, layer)]
            chains |= {f"{name}.{layer}": "relu" for layer in layers}
            chains[f"{name}.{layers[-1]}"] = "add+relu"
    return chains


def step(model, x):
    logits = model(x)
    nn.functional.cross_entropy(logits, torch.arange(len(x), device=x.device)).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"logits": logits, **gradients, **dict(model.named_buffers())}


def compare(stock, fuse, dtype, device="cpu"):
    """Each result's error, relative to its norm."""
    x = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    model = ours.convert(copy.deepcopy(stock).to(device, dtype), fuse=fuse)
    assert ours.fusions(model) == (every_chain(stock) if fuse else {})
    got = step(model, x.to(dtype))
    expected = step(copy.deepcopy(stock).to(device, torch.float64), x.double())

    names = operators(got["logits"])
    layers = sum(isinstance(module, nn.BatchNorm2d) for module in stock.modules())
    assert sum(name.startswith("Nbnorm") for name in names) == layers
    assert any(name.startswith("Relu") for name in names) != fuse
    assert list(got) == list(expected)
    return {
        name: ((got[name].double() - want).norm() / want.double().norm().clamp(1e-30)).item()
        for name, want in expected.items()
    }


def assert_below(errors, limit):
    assert not {name: error for name, error in errors.items() if not error < limit}


@pytest.mark.optional
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("fuse", [False, True], ids=["converted", "fused"])
def test_a_pretrained_resnet(pretrained, fuse, training):
    assert len(every_chain(pretrained)) == 17
    assert_below(compare(pretrained.train(training), fuse, torch.float64), 1e-9)
    # In float32 a ReLU's input may round across zero, which changes gradients by a step.
    assert compare(pretrained, fuse, torch.float32)["logits"] < 2e-5


@pytest.mark.parametrize("library", ["timm", "torchvision"])
@pytest.mark.parametrize("fuse", [False, True], ids=["converted", "fused"])
def test_a_bottleneck_resnet(request, device, library, fuse):
    module = request.getfixturevalue(library)
    torch.manual_seed(0)
    if library == "timm":
        stock = module.create_model("resnet26", zero_init_last=False)
    else:
        stock = module.models.ResNet(module.models.resnet.Bottleneck, [2, 1, 1, 1])
    assert_below(compare(stock, fuse, torch.float64, device), 1e-9)


@pytest.mark.parametrize("fuse", [False, True], ids=["converted", "fused"])
def test_features_are_extracted_by_the_same_names(torchvision, fuse):
    from torchvision.models import feature_extraction

    stock, x = torchvision.models.resnet18().double(), torch.randn(2, 3, 32, 32).double()
    models = ours.convert(copy.deepcopy(stock), fuse=fuse), stock
    got, expected = map(feature_extraction.get_graph_node_names, models)
    assert got == expected
    extractors = (feature_extraction.create_feature_extractor(m, ["layer1.0.bn2"]) for m in models)
    torch.testing.assert_close(*(extract(x) for extract in extractors))
