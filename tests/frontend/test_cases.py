"""The small models in tests/cases, each after a kind of fault that other engines have had."""

import json

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.cases import CASES, data_sets, read


def test_the_table_lists_each_case():
    table = (CASES[0].parent / "README.md").read_text()
    assert sorted(line.split("`")[1] for line in table.splitlines() if line.startswith("| `")) == [
        case.name for case in CASES
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    """One compile serves all of a case's data sets."""
    names = [value.name for value in onnx.load(case / "model.onnx").graph.input]
    own = json.loads((case / "case.json").read_text()) if (case / "case.json").exists() else {}
    model = topi_intel.compile(case / "model.onnx", precision=own.get("precision", "float32"))
    tolerance = own.get("tolerance", 1e-4)
    for data_set in data_sets(case):
        results = model.run(dict(zip(names, read(case, "input", data_set), strict=True)))
        for result, expected in zip(results, read(case, "output", data_set), strict=True):
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True, strict=True)
