"""Train a small network on handwritten digits, with and without batch norm and with no framework.

From a checkout: python -m examples.digits [--device cuda]

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

import nbnorm

WIDTHS = (64, 64, 64, 64, 64, 10)
BATCH, RATE, HELD_OUT = 50, 0.05, 297


class Network:
    """Dense layers with ReLU between them. `xp` is NumPy or CuPy."""

    def __init__(self, xp: Any, device: str, batch_norm: bool) -> None:
        random = np.random.default_rng(0)
        self.xp = xp
        self.weights = [
            xp.asarray(random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)), np.float32)
            for inputs, outputs in pairwise(WIDTHS)
        ]
        self.biases = [xp.zeros(outputs, np.float32) for outputs in WIDTHS[1:]]
        hidden = WIDTHS[1:-1] if batch_norm else ()
        self.norms = [nbnorm.BatchNorm(width, device=device) for width in hidden]

    def forward(self, x: Any, training: bool) -> Any:
        """The logits."""
        self.inputs, self.saved = [], []
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = self.xp.maximum(x, 0) if depth else x
            self.inputs.append(x)
            x = x @ weight + bias
            if depth < len(self.norms):
                x, saved = self.norms[depth].train(training).forward(x)
                self.saved.append(saved)
        return x

    def descend(self, delta: Any) -> None:
        """One step of gradient descent, from the gradient of the last forward's logits."""
        for depth in reversed(range(len(self.weights))):
            if depth < len(self.norms):
                norm = self.norms[depth]
                gradients = norm.backward(delta, self.saved[depth])
                norm.weight -= RATE * gradients.dweight
                norm.bias -= RATE * gradients.dbias
                delta = gradients.dx
            x = self.inputs[depth]
            upstream = (delta @ self.weights[depth].T) * (x > 0)
            self.weights[depth] -= RATE * (x.T @ delta)
            self.biases[depth] -= RATE * delta.sum(axis=0)
            delta = upstream


def cross_entropy(xp: Any, logits: Any, one_hot: Any) -> tuple[Any, Any]:
    """The mean loss, and its gradient."""
    logits = logits - logits.max(axis=1, keepdims=True)
    logs = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
    return -(logs * one_hot).sum() / len(logits), (xp.exp(logs) - one_hot) / len(logits)


def train(network: Network, digits: Any, epochs: int) -> Iterator[tuple[float, float]]:
    """For each epoch, the training loss and the accuracy on held-out digits."""
    xp, random = network.xp, np.random.default_rng(1)
    images, one_hot = np.float32(digits.data / 16), np.eye(10, dtype=np.float32)[digits.target]
    for _ in range(epochs):
        batches, total = random.permutation(len(images) - HELD_OUT).reshape(-1, BATCH), 0.0
        for batch in batches:
            logits = network.forward(xp.asarray(images[batch]), training=True)
            loss, delta = cross_entropy(xp, logits, xp.asarray(one_hot[batch]))
            network.descend(delta)
            total += float(loss)
        guesses = network.forward(xp.asarray(images[-HELD_OUT:]), training=False).argmax(axis=1)
        yield total / len(batches), float(np.mean(guesses.tolist() == digits.target[-HELD_OUT:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    try:
        from sklearn.datasets import load_digits

        nbnorm.BatchNorm(1, device=options.device)
    except ImportError as error:
        parser.error(f"{error}; the digits come with scikit-learn, so install that")
    except nbnorm.BackendError as error:
        parser.error(str(error))
    xp = np
    if options.device == "cuda":
        import cupy as xp

    digits = load_digits()
    runs = [train(Network(xp, options.device, on), digits, options.epochs) for on in (False, True)]
    print(f"{'':5}{'plain':>20}{'with batch norm':>20}")
    print("epoch" + f"{'loss':>10}{'accuracy':>10}" * 2)
    for epoch, results in enumerate(zip(*runs, strict=True), start=1):
        print(f"{epoch:5}" + "".join(f"{loss:10.4f}{right:10.1%}" for loss, right in results))


if __name__ == "__main__":
    main()
