"""The small models in tests/cases."""

from pathlib import Path

import onnx

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/model.onnx"))


def data_sets(case):
    return range(len(list(case.glob("test_data_set_*"))))


def read(case, kind, data_set=0):
    paths = sorted(case.glob(f"test_data_set_{data_set}/{kind}_*.pb"), key=lambda path: (len(path.name), path.name))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
