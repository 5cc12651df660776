"""The built-in networks, written as an exporter would write them: ONNX models that still hold BatchNormalization."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..errors import Error
from ..support import hub

__all__ = ["DEFAULT_SHAPE", "NAMES", "build"]

DEFAULT_SHAPE = (1, 3, 224, 224)
_CLASSES = 1000


class _Writer:
    """Appends layers to a model. A layer is named as in PyTorch, so that trained weights are found by name."""

    def __init__(self, name: str, trained: Mapping[str, np.ndarray] | None) -> None:
        self.model = onnx.ModelProto(ir_version=8, producer_name="topi-intel")
        self.model.opset_import.add(version=17)
        self.model.graph.name = name
        self._trained = trained
        self._random = np.random.default_rng(0)

    def node(self, op_type: str, inputs: list[str], output: str, **attributes: object) -> str:
        self.model.graph.node.append(helper.make_node(op_type, inputs, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    def constant(self, name: str, array: np.ndarray) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, name: str, shape: tuple[int, ...], mean: float, deviation: float) -> str:
        if self._trained is None:
            # Uniform, so that a variance stays positive. Its width is the square root of 12 deviations.
            array = (self._random.random(shape, dtype=np.float32) - 0.5) * (deviation * math.sqrt(12)) + mean
        elif name in self._trained and self._trained[name].shape == shape:
            array = self._trained[name]
        else:
            raise Error(f"the downloaded weights have no {name} of shape {shape}; clear Hugging Face's cache and retry")
        return self.constant(name, array.astype(np.float32, copy=False))

    def conv_norm(
        self,
        x: str,
        names: tuple[str, str],
        channels: tuple[int, int],
        kernel: int,
        stride: int = 1,
        groups: int = 1,
        gain: float = 1.0,
    ) -> str:
        """A convolution and its BatchNormalization. Seeded, they scale the mean square by `2 * gain ** 2`."""
        conv, norm = names
        inputs, outputs = channels
        fan_in = inputs // groups * kernel**2
        weight = self.weight(f"{conv}.weight", (outputs, inputs // groups, kernel, kernel), 0, math.sqrt(2 / fan_in))
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        x = self.node("Conv", [x, weight], conv, group=groups, **window)
        means = {"weight": gain, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        statistics = [self.weight(f"{norm}.{key}", (outputs,), mean, 0.1 * (mean or 1)) for key, mean in means.items()]
        return self.node("BatchNormalization", [x, *statistics], norm, epsilon=1e-5)

    def relu(self, x: str) -> str:
        return self.node("Relu", [x], f"{x}.relu")

    def classify(self, x: str, name: str, channels: int) -> None:
        x = self.node("Flatten", [self.node("GlobalAveragePool", [x], "pool")], "features")
        weight = self.weight(f"{name}.weight", (_CLASSES, channels), 0, math.sqrt(1 / channels))
        self.node("Gemm", [x, weight, self.weight(f"{name}.bias", (_CLASSES,), 0, 0.1)], "output", transB=1)


# The last layer of a residual branch is kept small, or seeded activations would double with each block.
_BRANCH_GAIN = 0.25
# A layer with no ReLU after it must not make up for one.
_LINEAR_GAIN = math.sqrt(0.5)


def _resnet(net: _Writer, depths: tuple[int, ...], bottleneck: bool) -> None:
    x = net.relu(net.conv_norm("input", ("conv1", "bn1"), (3, 64), 7, stride=2, gain=_LINEAR_GAIN))
    x = net.node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for index in range(depth):
            block = f"layer{stage + 1}.{index}"
            stride = 2 if stage and not index else 1
            if bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                layers = [(width, 3, stride), (width, 3, 1)]
            branch, inputs = x, channels
            for number, (outputs, kernel, step) in enumerate(layers, 1):
                last = number == len(layers)
                names = (f"{block}.conv{number}", f"{block}.bn{number}")
                branch = net.conv_norm(branch, names, (inputs, outputs), kernel, step, gain=_BRANCH_GAIN if last else 1)
                branch, inputs = branch if last else net.relu(branch), outputs
            if stride != 1 or inputs != channels:
                names = (f"{block}.downsample.0", f"{block}.downsample.1")
                x = net.conv_norm(x, names, (channels, inputs), 1, stride, gain=_LINEAR_GAIN)
            x, channels = net.relu(net.node("Add", [branch, x], f"{block}.add")), inputs
    net.classify(x, "fc", channels)


def _mobilenet_v2(net: _Writer) -> None:
    bounds = [net.constant(name, np.array(value, np.float32)) for name, value in (("zero", 0), ("six", 6))]

    def layer(x: str, name: str, channels: tuple[int, int], kernel: int, stride: int = 1, groups: int = 1) -> str:
        x = net.conv_norm(x, (f"{name}.conv", f"{name}.bn"), channels, kernel, stride, groups)
        return net.node("Clip", [x, *bounds], f"{name}.relu6")

    x, channels = layer("input", "stem", (3, 32), 3, stride=2), 32
    # Expansion, output channels, blocks, and the first block's stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for stage, (expansion, outputs, depth, stride) in enumerate(stages):
        for index in range(depth):
            block, hidden, residual = f"blocks.{stage}.{index}", channels * expansion, index > 0
            branch = x if expansion == 1 else layer(x, f"{block}.expand", (channels, hidden), 1)
            branch = layer(branch, f"{block}.depthwise", (hidden, hidden), 3, 1 if residual else stride, hidden)
            names = (f"{block}.project.conv", f"{block}.project.bn")
            branch = net.conv_norm(branch, names, (hidden, outputs), 1, gain=_BRANCH_GAIN if residual else _LINEAR_GAIN)
            x, channels = net.node("Add", [x, branch], f"{block}.add") if residual else branch, outputs
    net.classify(layer(x, "head", (channels, 1280), 1), "classifier", 1280)


_LAYERS: dict[str, Callable[[_Writer], None]] = {
    "resnet18": partial(_resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet50": partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": _mobilenet_v2,
}
_TRAINED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
NAMES = tuple(_LAYERS)


def build(name: str, *, pretrained: bool = False) -> onnx.ModelProto:
    """A built-in network on seeded weights, or on timm's trained ones. Its batch, height and width are open."""
    if name not in _LAYERS:
        raise Error(f"there is no built-in network {name!r}; choose one of {', '.join(NAMES)}")
    if pretrained and name not in _TRAINED:
        raise Error(f"{name} has seeded weights only; there are trained ones for {' and '.join(_TRAINED)}")
    net = _Writer(name, hub.read_weights(_TRAINED[name]) if pretrained else None)
    _LAYERS[name](net)
    graph = net.model.graph
    graph.input.append(helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, "height", "width"]))
    graph.output.append(helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", _CLASSES]))
    return net.model


def default_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """The input shape that a model from `build` takes when none is given; nothing once it has been edited."""
    if model.producer_name != "topi-intel" or model.graph.name not in NAMES or len(model.graph.input) != 1:
        return {}
    (image,) = model.graph.input
    sizes = [dimension.dim_value for dimension in image.type.tensor_type.shape.dim]
    return {image.name: DEFAULT_SHAPE} if sizes == [0, DEFAULT_SHAPE[1], 0, 0] else {}
