"""The logs in tuning_logs/ open whole, and cover the built-in networks on the device that they name."""

import json

import pytest

from topi_intel import frontend
from topi_intel.choices import Chooser
from topi_intel.choices.tuned import Tuned
from topi_intel.graph.pipeline import to_functions
from topi_intel.kernels import lookup
from topi_intel.kernels.function import Choice
from topi_intel.support.paths import data_folder
from topi_intel.target import cpu_family
from topi_intel.workloads import Workload

FAMILY, DEVICE = cpu_family(8), "AMD EPYC (AVX2)"


def test_every_record_is_chosen_on_its_device_and_on_no_other():
    lines = (data_folder("tuning_logs") / "amd-epyc-avx2.jsonl").read_text().splitlines()
    assert lines
    here, elsewhere = Tuned(FAMILY, DEVICE), Tuned(cpu_family(16), "AMD EPYC (AVX-512)")
    for record in map(json.loads, lines):
        workload, config = Workload.from_json(record["workload"]), lookup.config_from_json(record["config"])
        assert lookup.declines_config(workload, config, FAMILY) is None
        assert config in here.shipped(workload)
        assert elsewhere.shipped(workload) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", frontend.networks.NAMES)
def test_a_built_in_network_is_covered(name):
    module = to_functions(Chooser(FAMILY, Tuned(FAMILY, DEVICE)))(frontend.load(name).module)
    origins = {Choice.of(func).origin for symbol, func in module.functions_items() if symbol.name_hint != "main"}
    assert origins == {"tuned"}
