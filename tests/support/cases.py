"""The small models in tests/cases."""

from pathlib import Path

import onnx

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/model.onnx"))


def read(case, kind):
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(case.glob(f"*/{kind}_*.pb"))]
