"""Slices with a negative step along an open axis, which may be empty."""

import numpy as np

import topi_intel
from tests.support.models import ints, make_model, node, normal

FAR = 2**62
# Start, end and step.
BOUNDS = [(-1, -FAR, -1), (-3, -FAR, -1), (-FAR, -FAR, -1), (2, -FAR, -2), (FAR, 0, -1), (-2, -4, -1)]


def test_no_start_reads_from_an_empty_axis():
    nodes, weights = [], {"axis": ints(1)}
    for index, bounds in enumerate(BOUNDS):
        start, end, step = names = [f"{role}{index}" for role in ("start", "end", "step")]
        weights |= dict(zip(names, map(ints, bounds), strict=True))
        nodes.append(node("Slice", ["x", start, end, "axis", step], [f"y{index}"]))
    model = topi_intel.compile(make_model(nodes, {"x": [2, "n"]}, weights, [each.output[0] for each in nodes]))
    for length in 5, 0, 1, 2:
        x = normal(2, length)
        for result, (start, end, step) in zip(model.run([x]), BOUNDS, strict=True):
            # ONNX starts at the first element where Python would start before it.
            np.testing.assert_array_equal(result, x[:, max(start, -length) : end : step], strict=True)
