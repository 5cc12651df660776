"""Convolutional networks for tests, a layer at a time."""

import math

import numpy as np

from tests.support.models import make_model, node, normal


class Net:
    """Each method that adds a layer returns its result's name."""

    def __init__(self):
        self.nodes, self.weights = [], {"zero": np.float32(0), "six": np.float32(6)}

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, list(inputs), [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, *shape, scale=1):
        self.weights[name := f"w{len(self.weights)}"] = normal(*shape, seed=len(self.weights)) * np.float32(scale)
        return name

    def conv(self, x, outputs, inputs, taps=1, stride=1, group=1):
        weight = self.constant(outputs, inputs // group, taps, taps, scale=1 / math.sqrt(inputs // group) / taps)
        window = dict(pads=[taps // 2] * 4, strides=[stride] * 2, group=group)
        return self.op("Conv", x, weight, self.constant(outputs), **window)

    def activated(self, x, kind, channels):
        if kind == "swish":
            return self.op("Mul", x, self.op("Sigmoid", x))
        return self.op(kind, x, *{"Clip": ["zero", "six"], "PRelu": [self.constant(channels, 1, 1)]}.get(kind, []))

    def hidden(self, x, inputs, hidden, activation="Clip", taps=3, stride=1):
        x = self.activated(self.conv(x, hidden, inputs), activation, hidden)
        return self.activated(self.conv(x, hidden, hidden, taps, stride, hidden), activation, hidden)

    def excited(self, x, channels):
        squeezed = self.op("Relu", self.conv(self.op("GlobalAveragePool", x), 6, channels))
        return self.op("Mul", x, self.op("HardSigmoid", self.conv(squeezed, channels, 6)))

    def model(self, shape, *outputs):
        return make_model(self.nodes, {"x": shape}, self.weights, outputs)
