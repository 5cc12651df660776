"""Small seeded graphs of the operators that have templates, against ONNX Runtime."""

import contextlib

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import agrees_at_each
from tests.support.models import ints, make_model, node, reference
from topi_intel.runtime import Executor
from topi_intel.workloads.draws import Draw

TARGETS = ("intel/cpu", "intel_graphics", "intel/cpu", "intel/portable")


class Graph:
    """Grows by nodes that each read earlier 4-D values."""

    def __init__(self, seed):
        self.draw = draw = Draw(seed)
        shape = (draw.one(1, 1, 2), draw.one(3, 16, 20), draw.between(4, 9), draw.between(4, 9))
        self.feeds = {"x": draw.rng.standard_normal(shape, np.float32)}
        self.nodes, self.weights, self.shapes = [], {}, {"x": shape}

    def constant(self, array):
        self.weights[name := f"c{len(self.weights)}"] = array
        return name

    def random(self, *shape, scale=1.0):
        array = np.asarray(self.draw.rng.standard_normal(shape, np.float32) * np.float32(scale))
        if self.draw.between(0, 5):
            return self.constant(array)
        self.feeds[name := f"i{len(self.feeds)}"] = array
        return name

    def add(self, operator, inputs, **attributes):
        self.nodes.append(node(operator, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        self.shapes[name] = reference(self.model([name]), self.feeds)[0].shape
        return name

    def model(self, outputs):
        return make_model(self.nodes, self.feeds, self.weights, outputs)

    def conv(self, x, shape):
        draw, channels = self.draw, shape[1]
        groups, size = draw.one(1, 1, channels), draw.one(1, 3)
        outputs = channels if groups > 1 else draw.one(channels, 7, 16, 32)
        weight = self.random(outputs, channels // groups, size, size, scale=(channels // groups * size**2) ** -0.5)
        self.add(
            "Conv",
            [x, weight, self.random(outputs)],
            group=groups,
            pads=[size // 2] * 4,
            strides=[draw.one(1, 1, 2), 1],
        )

    def transposed(self, x, shape):
        self.add("ConvTranspose", [x, self.random(shape[1], 9, 2, 2, scale=shape[1] ** -0.5)], strides=[1, 2])

    def pool(self, x, shape):
        kind = self.draw.one("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
        self.add(kind, [x], **({} if "Global" in kind else dict(kernel_shape=[2, 3], pads=[1, 1, 0, 1])))

    def unary(self, x, shape):
        self.add(self.draw.one("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Neg"), [x])

    def binary(self, x, shape):
        fitting = [
            name
            for name, other in self.shapes.items()
            if all(a == b or 1 in (a, b) for a, b in zip(shape, other, strict=True))
        ]
        broadcast = self.draw.one((shape[1], 1, 1), shape[3:], shape, (), (shape[2], 1))
        other = self.draw.one(*fitting) if self.draw.between(0, 1) else self.random(*broadcast)
        self.add(self.draw.one("Add", "Sub", "Mul"), self.draw.one([x, other], [other, x]))

    def concat(self, x, shape):
        fitting = [name for name, other in self.shapes.items() if (other[0], other[2:]) == (shape[0], shape[2:])]
        self.add("Concat", [self.draw.one(*fitting), x], axis=1)

    def slice(self, x, shape):
        axis = self.draw.one(1, 1, 2, 3)
        start = self.draw.one(0, min(16, shape[axis] - 1), shape[axis] // 2)
        self.add("Slice", [x, *(self.constant(ints(n)) for n in (start, 999, axis, self.draw.one(1, 1, 2)))])

    def pad(self, x, shape):
        channels = self.draw.one(0, 0, 3)
        pads = self.constant(ints(0, channels, *self.draw.between(0, 2, 2), 0, 0, *self.draw.between(0, 2, 2)))
        self.add(
            "Pad", [x, pads, self.constant(np.float32(self.draw.one(0, 0.5)))], mode=self.draw.one("constant", "edge")
        )

    def resize(self, x, shape):
        self.add("Resize", [x, "", self.constant(np.float32([1, 1, 2, 1]))], mode=self.draw.one("nearest", "linear"))

    def softmax(self, x, shape):
        self.add("Softmax", [x], axis=self.draw.between(1, 3))

    def transpose(self, x, shape):
        self.add("Transpose", [x], perm=self.draw.one([0, 2, 3, 1], [0, 1, 3, 2]))

    def matmul(self, x, shape):
        self.add("MatMul", [x, self.random(shape[3], 5, scale=shape[3] ** -0.5)])

    def flattened(self, x, shape):
        """A product between reshapes, as exporters write it, with a residual from before them."""
        before = set(self.shapes)

        def reshaped(value, *sizes):
            return self.add("Reshape", [value, self.constant(ints(*sizes))])

        x, width = reshaped(x, shape[0], -1, shape[3]), shape[3]
        if self.draw.between(0, 1):
            x = self.add("Softmax", [x])
        else:
            x = self.add("LayerNormalization", [x, self.random(width)], epsilon=0.1)
        product = self.add("Gemm", [reshaped(x, -1, width), self.random(width, width, scale=width**-0.5)])
        operands = [reshaped(product, shape[0], -1, width), x]
        total = self.add(self.draw.one("Add", "Mul"), self.draw.one(operands, operands[::-1]))
        self.shapes = {name: self.shapes[name] for name in self.shapes if name in before}
        reshaped(total, *shape)

    def reshape(self, x, shape):
        self.add("Reshape", [x, self.constant(ints(shape[0], shape[1], 1, -1))])

    def reduce(self, x, shape):
        self.add(self.draw.one("ReduceMean", "ReduceMax"), [x, self.constant(ints(self.draw.one(1, 2)))])

    def norm(self, x, shape):
        """Of data so large that its squares are past float16's range. Two are spelt out, one as no exporter would."""
        x, axis = self.add("Mul", [x, self.constant(np.float32(300))]), self.draw.one(1, 3)
        del self.shapes[x]  # No other node is to read the large values.
        form, axes = self.draw.one("layer", "rms", "sum"), self.constant(ints(axis))
        if form == "layer":
            self.add("LayerNormalization", [x, self.random(shape[3])], epsilon=900.0)
            return
        before = set(self.shapes)
        size = self.add("ReduceMean" if form == "rms" else "ReduceSum", [self.add("Mul", [x, x]), axes])
        size = self.add("Sqrt", [self.add("Add", [size, self.constant(np.float32(900))])])
        numerator = x if form == "rms" else self.add("Abs", [x])
        self.shapes = {name: self.shapes[name] for name in self.shapes if name in before}
        self.add("Div", [numerator, size])

    def grow(self):
        common = [
            self.conv,
            self.conv,
            self.unary,
            self.binary,
            self.binary,
            self.pool,
            self.concat,
            self.pad,
            self.norm,
            self.flattened,
        ]
        rare = [
            self.transposed,
            self.slice,
            self.resize,
            self.softmax,
            self.transpose,
            self.matmul,
            self.reshape,
            self.reduce,
        ]
        names = list(self.shapes)
        x = self.draw.one(names[-1], names[-1], self.draw.one(*names))
        self.draw.one(*common, *common, *rare)(x, self.shapes[x])


class OpenGraph(Graph):
    """With an open batch and open sides. In its shapes, an open size is the pair that two trial inputs give."""

    def __init__(self, seed):
        super().__init__(seed)
        self.channels = self.shapes["x"][1]
        self.trials = [self.feed(2, 23, 29), self.feed(3, 41, 53)]
        self.shapes = {"x": ((2, 3), self.channels, (23, 41), (29, 53))}

    def feed(self, batch, height, width):
        return {"x": self.draw.rng.standard_normal((batch, self.channels, height, width), np.float32)}

    def random(self, *shape, scale=1.0):
        shape = [1 if isinstance(size, tuple) else size for size in shape]
        return self.constant(self.draw.rng.standard_normal(shape, np.float32) * np.float32(scale))

    def add(self, operator, inputs, **attributes):
        self.nodes.append(node(operator, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        shapes = (reference(self.model([name]), feeds)[0].shape for feeds in self.trials)
        self.shapes[name] = tuple(a if a == b else (a, b) for a, b in zip(*shapes, strict=True))
        return name

    def model(self, outputs):
        return make_model(self.nodes, {"x": ("n", self.channels, "h", "w")}, self.weights, outputs)

    def window(self, x, shape):
        draw = self.draw
        padding = draw.one(dict(auto_pad="SAME_UPPER"), dict(auto_pad="SAME_LOWER"), dict(pads=[1] * 4, ceil_mode=1))
        settings = dict(kernel_shape=[3, draw.one(2, 3)], strides=[draw.one(1, 2), 2], **padding)
        if "auto_pad" in padding and draw.between(0, 1):
            self.add("Conv", [x, self.random(16, shape[1], *settings["kernel_shape"], scale=0.1)], **settings)
        else:
            self.add(draw.one("MaxPool", "AveragePool"), [x], **settings)

    def slice(self, x, shape):
        bounds = self.draw.one((0, 999, 2, 2), (-1, -999, 3, -1), (-3, 999, 3, 1), (0, 1, 2, 1), (1, 999, 0, 1))
        if bounds[2] or shape[0] == (2, 3):
            self.add("Slice", [x, *(self.constant(ints(n)) for n in bounds)])

    def resize_to_another(self, x, shape):
        other = self.draw.one(*self.shapes)
        self.nodes.append(node("Shape", [other], [sides := f"s{len(self.nodes)}"], start=2))
        self.add("Resize", [x, "", "", sides], axes=[2, 3], mode=self.draw.one("nearest", "linear"))

    def swap(self, x, shape):
        self.add("Transpose", [x], perm=self.draw.one([0, 1, 3, 2], [3, 1, 2, 0]))

    def grow(self):
        common = [self.conv, self.unary, self.binary, self.window, self.concat, self.slice, self.pad]
        rare = [self.transposed, self.resize, self.resize_to_another, self.softmax, self.swap, self.reduce]
        names = list(self.shapes)
        x = self.draw.one(names[-1], names[-1], self.draw.one(*names))
        self.draw.one(*common, *rare)(x, self.shapes[x])


def check_open(seed):
    graph = OpenGraph(seed)
    while len(graph.shapes) < 6:
        graph.grow()
    read = {name for each in graph.nodes for name in each.input}
    model = graph.model([name for name in graph.shapes if name not in read])
    feeds = []
    for sizes in (2, 9, 6), (1, 1, 1), (0, 5, 4), (3, 2, 17), (1, 12, 1), (2, 9, 6):
        with contextlib.suppress(Exception):  # ONNX Runtime says at which sizes the model is valid.
            reference(model, each := graph.feed(*sizes))
            feeds.append(each)
    agrees_at_each(model, graph.trials[0], *feeds, target=TARGETS[seed % len(TARGETS)])


def check(seed, device):
    """Every third graph runs in float16."""
    half = seed % 3 == 2
    graph = Graph(seed)
    for _ in range(9):
        graph.grow()
    read = {name for each in graph.nodes for name in each.input}
    values = [each.output[0] for each in graph.nodes]
    model = graph.model(
        [name for name in values if name not in read or (name in graph.shapes and not graph.draw.between(0, 7))]
    )
    plan = topi_intel.compile(
        model, target=TARGETS[seed % len(TARGETS)], precision="float16" if half else "float32"
    ).plan
    executor = Executor(plan, device, poison=True, guard=True, cache=False)
    for result, expected in zip(executor.run(graph.feeds), reference(model, graph.feeds), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-2 * np.abs(expected).max() if half else 1e-4)
    assert executor.damaged_buffers() == []


@pytest.mark.parametrize("seed", range(4))
def test_a_few_graphs(seed, intel_device):
    check(seed, intel_device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 60))
def test_many_graphs(seed, intel_device):
    check(seed, intel_device)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_graphs_with_open_sizes(seed, intel_device):
    check_open(seed)
