"""Operators and templates from outside the package. Each runs in a process of its own, as the registry is global."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import topi_intel
from tests.support.manual import ROOT, script

EXAMPLE = script(ROOT / "docs/adding-an-operator.md")
DEFINITIONS = EXAMPLE[: EXAMPLE.index("topi_intel.tune(")]

SEVERAL_RESULTS = """
@dataclass(frozen=True)
class Halves(Workload):
    operator = "halves"
    data: tuple
    dtype: str = "float32"
    flops = 1

    @property
    def results(self):
        return tuple(Slot(name, tuple(self.data), self.dtype) for name in ("output", "fraction"))

@dataclass(frozen=True)
class HalvesConfig(Config):
    template = "halves"

@template
class HalvesTemplate(Template):
    config, operators = HalvesConfig, (Halves,)

    def define(self, workload, config, inputs, finish):
        read = inputs[0].read
        return [
            te.compute(workload.data, lambda i: finish(te.floor(read(i)), [i]), OUTPUT),
            te.compute(workload.data, lambda i: read(i) - te.floor(read(i)), "fraction"),
        ]

    def schedule(self, sch, workload, config, family):
        for name in (OUTPUT, "fraction"):
            sch.bind(sch.get_loops(sch.get_sblock(name))[0], "blockIdx.x")

builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((3,), "float32"))
with builder.function("main", [x]):
    both = builder.emit(anchor(Halves((3,)), x))
    builder.emit_func_output([both[0] * relax.const(10.0), both[1] + both[1]])
results = topi_intel.compile(builder.get()).run([[1.25, -0.5, 7]])
np.testing.assert_array_equal(results, [[10, -10, 70], [0.5, 1, 0]])
"""

FURTHER_TEMPLATE = """
@dataclass(frozen=True)
class NaiveConfig(DistancesConfig):
    template = "naive_dense"

@template
class Naive(DistancesTemplate):
    config, operators = NaiveConfig, (topi_intel.workloads.Dense,)

    def define(self, workload, config, inputs, finish):
        (data, weight), k = inputs, te.reduce_axis((0, workload.data[1]), "k")
        sums = te.compute(workload.output, lambda i, j: te.sum(data.read(i, k) * weight.read(k, j), k), "sums")
        return te.compute(workload.output, lambda *index: finish(sums[index], index), OUTPUT)

dense = topi_intel.workloads.Dense((4, 8), (16, 8))
assert NaiveConfig(2) in topi_intel.configs(dense)
inputs = dense.sample_inputs(np.random.default_rng(0))
model = topi_intel.compile(dense, config={"template": "naive_dense", "rows": 2})
np.testing.assert_allclose(model.run(inputs)[0], dense.expected(inputs)[0], atol=1e-5)

try:
    template(type("Taken", (Naive,), {"config": type("Taken", (Config,), {"template": "dense"})}))
except topi_intel.Error as error:
    assert "built-in" in str(error)
else:
    raise AssertionError("a built-in name was taken")
"""

IN_A_TVM_BUILD = """
import tvm
built = tvm.compile(module, "intel_graphics", relax_pipeline="intel_graphics", tir_pipeline="intel_graphics")
assert "distances_10x40" in built.as_text()
"""


def run(program, folder):
    (folder / "program.py").write_text(program, "utf-8")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    result = subprocess.run([sys.executable, "program.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_several_results_a_further_template_and_a_tvm_build(tmp_path, intel_device):
    run(DEFINITIONS + SEVERAL_RESULTS + FURTHER_TEMPLATE + IN_A_TVM_BUILD, tmp_path)


@pytest.mark.slow
def test_what_the_example_leaves_is_usable_without_its_code(tmp_path, intel_device):
    run(EXAMPLE + "model.save('distances.tpi')", tmp_path)
    records = [json.loads(line) for line in (tmp_path / "distances.jsonl").read_text("utf-8").splitlines()]
    trials = [record for record in records if "config" in record]
    assert len({record["config"]["rows"] for record in trials}) == 3
    assert not any(record.get("error") for record in trials)

    assert topi_intel.load(tmp_path / "distances.tpi").run([np.zeros((10, 1, 24))])[0].min() > 0
    with pytest.warns(UserWarning, match="distances"):
        topi_intel.compile(topi_intel.workloads.Softmax((2, 3)), tuning_log=tmp_path / "distances.jsonl")


@pytest.mark.slow
def test_an_entry_point_is_loaded(tmp_path, intel_device):
    (tmp_path / "plugin.py").write_text(DEFINITIONS[DEFINITIONS.index("from dataclasses") :].partition("rng =")[0])
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[topi_intel.operators]\nmine = plugin\n")
    program = """
import topi_intel
workload = topi_intel.workloads.Workload.from_json(dict(operator="distances", rows=4, points=3, depth=2))
assert len(topi_intel.configs(workload)) == 3
"""
    run(program, tmp_path)


@pytest.mark.parametrize("name", ["nn.conv1d", "nn.max_pool1d", "split"])
def test_a_matcher_that_would_never_be_called_is_refused(name):
    with pytest.raises(topi_intel.Error, match=f"never be called: matchers see {name} as"):
        topi_intel.operators.matcher(name)


def test_a_matcher_of_an_operator_that_is_mostly_rewritten_is_warned():
    with pytest.warns(UserWarning, match="nn.conv3d of floats as nn.conv2d"):
        topi_intel.operators.matcher("nn.conv3d")
