import numpy as np
from onnx import TensorProto, helper, numpy_helper

from topi_intel.workloads import Conv2d

FIRST = Conv2d((1, 32, 8, 8), (32, 32, 1, 1))
SECOND = Conv2d((1, 32, 8, 8), (48, 32, 1, 1))


def small_network():
    """FIRST twice, with different epilogues, and then SECOND."""
    rng = np.random.default_rng(0)
    shapes = {"a": FIRST.weight, "b": FIRST.weight, "c": SECOND.weight}
    weights = [numpy_helper.from_array(rng.standard_normal(s, np.float32) / 6, name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["1"]),
        helper.make_node("Relu", ["1"], ["2"]),
        helper.make_node("Conv", ["2", "b"], ["3"]),
        helper.make_node("Conv", ["3", "c"], ["y"]),
    ]
    ports = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (("x", FIRST.data), ("y", SECOND.output))
    )
    graph = helper.make_graph(nodes, "small", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
