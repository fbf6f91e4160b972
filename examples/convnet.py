"""Train convolution, batch norm and ReLU on CuPy alone, to tell which way noisy stripes run.

From a checkout: python -m examples.convnet
"""

import argparse
from typing import Any

import numpy as np

import nbnorm
from nbnorm import cudnn

SIDE, DIRECTIONS, BATCH, RATE = 16, 4, 64, 0.05


def stripes(random: np.random.Generator) -> tuple[Any, Any]:
    """A batch of images, and the direction of each one's stripes."""
    labels = random.integers(DIRECTIONS, size=BATCH)
    angle = (labels * np.pi / DIRECTIONS).reshape(-1, 1, 1, 1)
    rows, columns = np.mgrid[:SIDE, :SIDE]
    phase = random.uniform(0, 2 * np.pi, angle.shape)
    waves = np.sin(1.2 * (rows * np.cos(angle) + columns * np.sin(angle)) + phase)
    return (waves + random.standard_normal(waves.shape)).astype(np.float32), labels


class Block:
    """A convolution that halves the image, then batch norm with ReLU fused into it."""

    def __init__(self, cp: Any, random: np.random.Generator, channels: int, filters: int) -> None:
        spread = (2 / (9 * channels)) ** 0.5
        self.w = cp.asarray(random.normal(0, spread, (filters, channels, 3, 3)).astype(np.float32))
        self.scale, self.shift, self.mean, self.variance = (
            cp.asarray(np.full(filters, value, np.float32)) for value in (1, 0, 0, 1)
        )

    def forward(self, x: Any, training: bool) -> Any:
        self.x = x
        y, self.saved = nbnorm.batch_norm(
            cudnn.convolution_forward(x, self.w, stride=2, padding=1),
            self.scale,
            self.shift,
            running_mean=self.mean,
            running_var=self.variance,
            training=training,
            activation="relu",
        )
        return y

    def descend(self, dy: Any) -> Any:
        """One step of gradient descent. Returns the input's gradient."""
        x, w, grads = self.x, self.w, nbnorm.batch_norm_backward(dy, self.saved)
        dx = cudnn.convolution_backward_data(grads.dx, w, x.shape, stride=2, padding=1)
        dw = cudnn.convolution_backward_filter(x, grads.dx, w.shape, stride=2, padding=1)
        self.w -= RATE * dw
        self.scale -= RATE * grads.dweight
        self.shift -= RATE * grads.dbias
        return dx


class Network:
    """Two blocks, and a last convolution as large as their output, which gives the logits."""

    def __init__(self, cp: Any, random: np.random.Generator) -> None:
        self.cp = cp
        self.blocks = [Block(cp, random, 1, 16), Block(cp, random, 16, 32)]
        self.head = cp.zeros((DIRECTIONS, 32, SIDE // 4, SIDE // 4), np.float32)

    def probabilities(self, images: Any, training: bool) -> Any:
        """On the host, where the loss is printed."""
        x = self.cp.asarray(images)
        for block in self.blocks:
            x = block.forward(x, training)
        self.features = x
        logits = cudnn.convolution_forward(x, self.head).get().reshape(BATCH, DIRECTIONS)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def step(self, images: Any, labels: Any) -> float:
        """Learn from one batch, and return its cross-entropy."""
        probabilities = self.probabilities(images, training=True)
        errors = (probabilities - np.eye(DIRECTIONS, dtype=np.float32)[labels]) / BATCH
        dlogits = self.cp.asarray(errors.reshape(BATCH, DIRECTIONS, 1, 1))
        x, head = self.features, self.head
        delta = cudnn.convolution_backward_data(dlogits, head, x.shape)
        self.head -= RATE * cudnn.convolution_backward_filter(x, dlogits, head.shape)
        for block in reversed(self.blocks):
            delta = block.descend(delta)
        return float(-np.log(probabilities[np.arange(BATCH), labels]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    try:
        cudnn.Backend().require()
    except nbnorm.BackendError as error:
        parser.error(f"cuDNN cannot run: {error}")
    import cupy

    random = np.random.default_rng(0)
    network = Network(cupy, random)
    for step in range(options.steps):
        loss = network.step(*stripes(random))
        if step % 10 == 0:
            print(f"step {step:4}  loss {loss:.4f}")
    images, labels = stripes(random)
    guesses = network.probabilities(images, training=False).argmax(axis=1)
    print(f"accuracy on new images {np.mean(guesses == labels):.1%}")


if __name__ == "__main__":
    main()
