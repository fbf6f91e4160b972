"""Trainers that name Inductor themselves run our kernels after `patch_inductor()`."""

import copy
import os
import re
from unittest import mock

import pytest

from ...support import python
from ...support.blocks import Block
from ...support.layers import SHAPE, ours
from ...support.models import import_torchvision

torch = pytest.importorskip("torch")
import_torchvision()
nn, assert_close = torch.nn, torch.testing.assert_close


class WithLoss(Block):
    def forward(self, x):
        return {"loss": self.residual(x).sin().mean()}


# As fixtures, these skip before `training` begins to expect a step.
@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


@pytest.fixture
def training(counts, tmp_path, monkeypatch):
    """A model and a batch. The test must take one step of SGD at a rate of 1 with them."""
    monkeypatch.chdir(tmp_path)
    model, x = WithLoss(), torch.randn(SHAPE)
    stock = copy.deepcopy(model)
    stock(x)["loss"].backward()
    torch.optim.SGD(stock.parameters(), 1).step()
    with ours.patch_inductor(), mock.patch.dict(os.environ):  # Trainer sets variables
        yield model, x
    assert sum(counts) == 2
    assert_close(model.state_dict(), stock.state_dict())


def test_accelerate(accelerate, training):
    model, x = training
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, dynamo_backend="inductor")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    accelerator.backward(model(x)["loss"])
    optimizer.step()
    accelerate.state.AcceleratorState._reset_state(True)


def test_transformers_trainer(accelerate, transformers, training):
    model, x = training
    state = accelerate.state.AcceleratorState
    state._reset_state(True)
    arguments = transformers.TrainingArguments(
        torch_compile=True, use_cpu=True, max_steps=1, max_grad_norm=0, save_strategy="no"
    )
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizers = optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    samples = [{"x": sample} for sample in x]
    transformers.Trainer(model, arguments, train_dataset=samples, optimizers=optimizers).train()
    state._reset_state(True)


def test_lightning(lightning, training):
    model, x = training

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    task = Task()
    task.model = model
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True)
    trainer.fit(torch.compile(task), torch.utils.data.DataLoader(x, len(x)))


def test_two_gloo_ranks(tmp_path):
    done = python("-m", "tests.support.patched_ranks", tmp_path / "store")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(\d+) norms were ours", done.stdout) == ["2", "2"]  # gloo may print too
