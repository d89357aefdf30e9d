"""Tables and optimizers the slow, obvious way: dense NumPy in float64, from the formulas."""

import json
from pathlib import Path

import numpy as np

import oarlock as ol


def recorded(name):
    """Values recorded from TensorFlow 2.22."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def bags(lists, weights=None):
    flat_weights = None if weights is None else [w for bag in weights for w in bag]
    return ol.Bags([i for bag in lists for i in bag], [len(bag) for bag in lists], flat_weights)


def pooling_matrix(ids, rows, combiner):
    """[bags, rows], such that the vectors are `matrix @ table`; and the rows that occur."""
    if not isinstance(ids, ol.Bags):
        ids = ol.Bags(np.ravel(ids), np.ones(np.size(ids), int))
    values = np.asarray(ids.values, int)
    weights = np.ones(len(values)) if ids.weights is None else np.asarray(ids.weights, float)
    matrix, start = np.zeros((len(ids.lengths), rows)), 0
    valid = (values >= 0) & (values < rows)
    for bag, length in enumerate(ids.lengths):
        entries = np.arange(start, start + length)
        w = weights[entries]
        divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt((w**2).sum())}[combiner]
        if divisor:
            np.add.at(matrix[bag], values[entries[valid[entries]]], w[valid[entries]] / divisor)
        start += length
    return matrix, np.isin(np.arange(rows), values)


class DenseTable:
    """Applies l2 to every row at every step."""

    def __init__(self, weights, optimizer, step=0):
        self.w, self.optimizer, self.step = np.array(weights, float), optimizer, step
        self.slots = {
            name: np.full(self.w.shape[: 1 if slot.per_row else 2], slot.initial_value)
            for name, slot in optimizer.slots().items()
        }

    def value(self, name):
        value = getattr(self.optimizer, name)
        return float(value(self.step)) if callable(value) else value

    def clip(self, x, name):
        bounds = self.value(name)
        if bounds is None:
            return x
        return np.clip(x, *(bounds if isinstance(bounds, tuple) else (-bounds, bounds)))

    def update(self, gradient, touched):
        kind, lr = type(self.optimizer).__name__, self.value("learning_rate")
        if kind == "Adam" and not self.optimizer.lazy:
            touched = np.ones(len(self.w), bool)
        w, slots = self.w[touched], {name: x[touched] for name, x in self.slots.items()}
        new = getattr(self, kind)(w, self.clip(gradient[touched], "clip_gradient"), slots, lr)
        scale = lr if self.optimizer.multiply_weight_decay_by_lr else 1
        self.w[touched] = self.clip(new - scale * self.value("weight_decay") * w, "clip_weight")
        for name, values in slots.items():
            self.slots[name][touched] = values
        if kind in ("SGD", "Adagrad", "RowwiseAdagrad"):
            accumulator = self.slots.get("accumulator", np.ones(len(self.w)))
            self.w *= np.exp(-self.value("l2") * lr / np.sqrt(accumulator.reshape(len(self.w), -1)))
        self.step += 1

    def SGD(self, w, g, s, lr):
        return w - lr * g

    def Momentum(self, w, g, s, lr):
        mu = self.value("momentum")
        s["momentum"] = mu * s["momentum"] + g
        return w - lr * (g + mu * s["momentum"] if self.optimizer.nesterov else s["momentum"])

    def Adagrad(self, w, g, s, lr):
        s["accumulator"] += g**2
        return w - lr * g / np.sqrt(s["accumulator"])

    def RowwiseAdagrad(self, w, g, s, lr):
        s["accumulator"] += (g**2).mean(1)
        return w - lr * g / np.sqrt(s["accumulator"])[:, None]

    def AdagradMomentum(self, w, g, s, lr):
        mu, b2, n = self.value("momentum"), self.value("b2"), s["accumulators"]
        s["accumulators"] = n = n + g**2 if b2 == 1 else b2 * n + (1 - b2) * g**2
        d = g * (n + self.value("eps")) ** (-1 / self.value("exponent"))
        s["momenta"] = m = mu * s["momenta"] + d
        return w - lr * (mu * m + d if self.optimizer.nesterov else m)

    def Adadelta(self, w, g, s, lr):
        rho, eps = self.value("rho"), self.value("eps")
        s["accum"] = rho * s["accum"] + (1 - rho) * g**2
        d = g * np.sqrt(s["accum_update"] + eps) / np.sqrt(s["accum"] + eps)
        s["accum_update"] = rho * s["accum_update"] + (1 - rho) * d**2
        return w - lr * d

    def Adam(self, w, g, s, lr):
        b1, b2, eps, t = self.value("b1"), self.value("b2"), self.value("eps"), self.step + 1
        s["m"], s["v"] = b1 * s["m"] + (1 - b1) * g, b2 * s["v"] + (1 - b2) * g**2
        if self.optimizer.bias_correction:
            lr *= np.sqrt(1 - b2**t) / (1 - b1**t)
        root = np.sqrt(s["v"] + eps**2) if self.optimizer.sum_inside_sqrt else np.sqrt(s["v"]) + eps
        return w - lr * s["m"] / root

    def RMSProp(self, w, g, s, lr):
        rho = self.value("decay")
        s["rms"] = rho * s["rms"] + (1 - rho) * g**2
        if self.optimizer.centered:
            s["mg"] = rho * s["mg"] + (1 - rho) * g
        root = np.sqrt(s["rms"] - s.get("mg", 0) ** 2 + self.value("eps"))
        s["momentum"] = self.value("momentum") * s["momentum"] + lr * g / root
        return w - s["momentum"]

    def FTRL(self, w, g, s, lr):
        k, l1, n = -self.value("learning_rate_power"), self.value("l1"), s["accum"] + g**2
        gain = g + 2 * self.value("l2_shrinkage") * w - (n**k - s["accum"] ** k) * w / lr
        scale = lr if self.optimizer.multiply_linear_by_lr else 1
        s["accum"], s["linear"] = n, s["linear"] + scale * gain
        z = s["linear"] / scale
        return (np.clip(z, -l1, l1) - z) / ((n**k + self.value("beta")) / lr + 2 * self.value("l2"))


def _falling(start):
    return lambda step: start / (1 + 0.25 * step)


#: Every rule, with each of its branches, shared options and schedules somewhere.
OPTIMIZERS = {
    "sgd": ol.optim.SGD(0.1),
    "sgd-l2": ol.optim.SGD(_falling(0.2), l2=_falling(0.5), clip_gradient=0.8),
    "momentum": ol.optim.Momentum(0.1, momentum=_falling(0.8), weight_decay=0.05),
    "nesterov": ol.optim.Momentum(0.1, nesterov=True, clip_weight=(-0.5, None)),
    "adagrad": ol.optim.Adagrad(0.3, clip_gradient=(None, 0.5), clip_weight=_falling(0.9)),
    "adagrad-l2": ol.optim.Adagrad(0.3, l2=0.2, weight_decay=0.01),
    "rowwise": ol.optim.RowwiseAdagrad(0.3, initial_accumulator_value=0.5),
    "rowwise-l2": ol.optim.RowwiseAdagrad(_falling(0.3), l2=0.2),
    "adagrad-momentum": ol.optim.AdagradMomentum(0.1, momentum=0.5, eps=0.01),
    "adagrad-momentum-cube": ol.optim.AdagradMomentum(
        0.1, momentum=0.5, nesterov=True, exponent=3, b2=_falling(1.0), eps=0.01
    ),
    "adadelta": ol.optim.Adadelta(0.5, rho=_falling(0.9), eps=0.01),
    "adam": ol.optim.Adam(0.1, eps=0.01, weight_decay=0.3, multiply_weight_decay_by_lr=True),
    "adam-engine": ol.optim.Adam(0.1, eps=0.1, bias_correction=False, sum_inside_sqrt=True),
    "adam-non-lazy": ol.optim.Adam(0.1, b1=_falling(0.9), eps=_falling(0.1), lazy=False),
    "rmsprop": ol.optim.RMSProp(0.1, momentum=0.5),
    "rmsprop-centered": ol.optim.RMSProp(_falling(0.1), decay=0.8, centered=True),
    "ftrl": ol.optim.FTRL(0.3, l1=_falling(0.4), l2=0.2, beta=0.1),
    "ftrl-scaled": ol.optim.FTRL(
        _falling(0.3),
        learning_rate_power=-0.3,
        l1=0.1,
        l2_shrinkage=0.1,
        beta=0.2,
        multiply_linear_by_lr=True,
    ),
}
