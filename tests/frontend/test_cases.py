"""The small models in tests/cases, each after a kind of fault that other engines have had."""

import json

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.cases import CASES, read


def test_the_table_lists_each_case():
    table = (CASES[0].parent / "README.md").read_text()
    assert sorted(line.split("`")[1] for line in table.splitlines() if line.startswith("| `")) == [
        case.name for case in CASES
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    graph = onnx.load(case / "model.onnx").graph
    feeds = dict(zip((value.name for value in graph.input), read(case, "input"), strict=True))
    own = json.loads((case / "case.json").read_text()) if (case / "case.json").exists() else {}
    model, tolerance = (
        topi_intel.compile(case / "model.onnx", precision=own.get("precision", "float32")),
        own.get("tolerance", 1e-4),
    )
    for result, expected in zip(model.run(feeds), read(case, "output"), strict=True):
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True, strict=True)
