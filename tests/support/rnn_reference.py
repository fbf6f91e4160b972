"""RNNs and their gradients in float64, one time step at a time, and problems to try."""

from dataclasses import dataclass
from itertools import count

import numpy as np
from hypothesis import strategies as st

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


# A cell takes the gates' sums over the input (a) and over the state (b), and the states h and c.
# It returns the next h and c, and a function from their gradients to those of a, b, h and c.


def relu_cell(a, b, h, c):
    return np.maximum(a + b, 0), c, lambda dh, dc: (*[dh * (a + b > 0)] * 2, 0, dc)


def tanh_cell(a, b, h, c):
    new = np.tanh(a + b)
    return new, c, lambda dh, dc: (*[dh * (1 - new**2)] * 2, 0, dc)


def lstm_cell(a, b, h, c):
    i, f, g, o = np.split(a + b, 4, axis=1)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    squashed = np.tanh(f * c + i * g)

    def backward(dh, dc):
        dc = dc + dh * o * (1 - squashed**2)
        di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
        gates = np.hstack([di, df, dg, dh * squashed * o * (1 - o)])
        return gates, gates, 0, dc * f

    return o * squashed, f * c + i * g, backward


def gru_cell(a, b, h, c):
    (a_r, a_z, a_n), (b_r, b_z, b_n) = np.split(a, 3, axis=1), np.split(b, 3, axis=1)
    r, z = sigmoid(a_r + b_r), sigmoid(a_z + b_z)
    n = np.tanh(a_n + r * b_n)

    def backward(dh, dc):
        dn = dh * (1 - z) * (1 - n**2)
        dr, dz = dn * b_n * r * (1 - r), dh * (h - n) * z * (1 - z)
        return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z, dc

    return (1 - z) * n + z * h, c, backward


CELLS = {"relu": relu_cell, "tanh": tanh_cell, "lstm": lstm_cell, "gru": gru_cell}


@dataclass(frozen=True)
class Recurrence:
    mode: str
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1
    steps: int = 4
    batch: int = 3
    lengths: tuple | None = None
    skip: bool = False
    absent: frozenset = frozenset()  # of hx, cx, dhy and dcy

    def suffixes(self, layer):
        return [f"_l{layer}", f"_l{layer}_reverse"][: self.directions]

    def parameter_shapes(self):
        rows, shapes = GATES[self.mode] * self.hidden, {}
        for layer in range(self.layers):
            width = self.directions * self.hidden if layer else self.inputs
            for suffix in self.suffixes(layer):
                shapes |= {} if self.skip and layer == 0 else {f"weight_ih{suffix}": (rows, width)}
                shapes[f"weight_hh{suffix}"] = (rows, self.hidden)
                shapes[f"bias_ih{suffix}"] = shapes[f"bias_hh{suffix}"] = (rows,)
        return shapes

    def draw(self, dtype="float64", clearance=0):
        """Parameters, arrays and exact results, with no ReLU within `clearance` of its kink."""
        state = (self.layers * self.directions, self.batch, self.hidden)
        names = {"hx", "dhy", "cx", "dcy"} if self.mode == "lstm" else {"hx", "dhy"}
        shapes = dict.fromkeys(sorted(names - self.absent), state)
        shapes["x"] = (self.steps, self.batch, self.inputs)
        shapes["dy"] = (self.steps, self.batch, self.directions * self.hidden)
        for seed in count():
            random, bound = np.random.default_rng(seed), self.hidden**-0.5
            parameters = {
                key: random.uniform(-bound, bound, shape).astype(dtype)
                for key, shape in self.parameter_shapes().items()
            }
            arrays = {key: random.normal(size=shape).astype(dtype) for key, shape in shapes.items()}
            results, nearest = self.solve(parameters, arrays)
            if self.mode != "relu" or nearest >= clearance:
                return parameters, arrays, results

    def solve(self, parameters, arrays):
        """Every output and gradient by name, and the least magnitude of any gate's sum."""
        parameters = {key: value.astype(np.float64) for key, value in parameters.items()}
        zeros = np.zeros((self.layers * self.directions, self.batch, self.hidden))
        hx, cx, dhy, dcy = (zeros + arrays.get(name, 0) for name in ("hx", "cx", "dhy", "dcy"))
        results = {name: zeros.copy() for name in ("hy", "cy", "dhx", "dcx")}
        y, layers = arrays["x"].astype(np.float64), []
        for layer in range(self.layers):
            sweeps = {
                layer * self.directions + index: KernelPlan(self, parameters, suffix)
                for index, suffix in enumerate(self.suffixes(layer))
            }
            outputs = []
            for at, sweep in sweeps.items():
                output, results["hy"][at], results["cy"][at] = sweep.forward(y, hx[at], cx[at])
                outputs.append(output)
            y = np.concatenate(outputs, axis=2)
            layers.append(sweeps)
        delta = arrays["dy"].astype(np.float64)
        for sweeps in reversed(layers):
            shares, delta = np.split(delta, self.directions, axis=2), 0
            for (at, sweep), dy in zip(sweeps.items(), shares, strict=True):
                dx, results["dhx"][at], results["dcx"][at] = sweep.backward(dy, dhy[at], dcy[at])
                delta = delta + dx
                results |= {key: sweep.gradients[key] for key in sweep.keys if key in parameters}
        if self.mode != "lstm":
            del results["cy"], results["dcx"]
        nearest = min(sweep.nearest for sweeps in layers for sweep in sweeps.values())
        return results | {"y": y, "dx": delta}, nearest


class KernelPlan:
    """One layer in one direction. Past its length, a sequence keeps its state and gives zeros."""

    def __init__(self, problem, parameters, suffix):
        self.keys = [name + suffix for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        skipped = np.tile(np.eye(problem.hidden), (GATES[problem.mode], 1))
        self.values = [parameters.get(key, skipped) for key in self.keys]
        self.cell, self.nearest, self.tape = CELLS[problem.mode], np.inf, []
        self.times = range(problem.steps)[:: -1 if suffix.endswith("reverse") else 1]
        self.lengths = np.array(problem.lengths or [problem.steps] * problem.batch)[:, None]

    def forward(self, x, h, c):
        w, r, w_bias, r_bias = self.values
        self.x, y = x, np.zeros((len(x), *h.shape))
        for time in self.times:
            live, a, b = time < self.lengths, x[time] @ w.T + w_bias, h @ r.T + r_bias
            new_h, new_c, backward = self.cell(a, b, h, c)
            self.nearest = np.abs(a + b).min(initial=self.nearest, where=live)
            self.tape.append((time, live, h, backward))
            y[time], h, c = live * new_h, np.where(live, new_h, h), np.where(live, new_c, c)
        return y, h, c

    def backward(self, dy, dh, dc):
        w, r, *_ = self.values
        dx, totals = np.zeros_like(self.x), [0] * 4
        for time, live, h, backward in reversed(self.tape):
            da, db, direct, earlier_dc = backward(live * (dh + dy[time]), live * dc)
            terms = da.T @ self.x[time], db.T @ h, da.sum(axis=0), db.sum(axis=0)
            totals = [total + term for total, term in zip(totals, terms, strict=True)]
            dx[time] = da @ w
            dh, dc = np.where(live, db @ r + direct, dh), np.where(live, earlier_dc, dc)
        self.gradients = dict(zip(self.keys, totals, strict=True))
        return dx, dh, dc


@st.composite
def recurrences(draw, mode, skip=False):
    steps, batch = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    hidden = draw(st.sampled_from([8, 1, 3, 5]))
    return Recurrence(
        mode,
        inputs=hidden if skip else draw(st.sampled_from([8, 1, 7])),
        hidden=hidden,
        layers=draw(st.integers(1, 2)),
        directions=draw(st.integers(1, 2)),
        steps=steps,
        batch=batch,
        lengths=draw(st.none() | st.tuples(*[st.integers(1, steps)] * batch)),
        skip=skip,
        absent=draw(st.frozensets(st.sampled_from(["hx", "cx", "dhy", "dcy"]))),
    )
