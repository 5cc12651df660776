"""The logs in tuning_logs/ open whole, and cover the built-in networks on the device that they name."""

import functools
import json

import pytest

from topi_intel import frontend
from topi_intel.choices import Chooser, Tuned
from topi_intel.choices.predictions import Predictor
from topi_intel.graph.pipeline import to_functions
from topi_intel.kernels import lookup
from topi_intel.kernels.function import Choice
from topi_intel.support.paths import data_folder
from topi_intel.target import cpu_family, family_of
from topi_intel.workloads import Workload

each_log = pytest.mark.parametrize("log", sorted(data_folder("tuning_logs").glob("*.jsonl")), ids=lambda log: log.stem)
network = functools.cache(frontend.load)


def opened(log):
    """Its lines, and the family and device that they are for."""
    records = [json.loads(line) for line in log.read_text().splitlines()]
    ((device, target),) = {(record["device"], record["target"]) for record in records}
    return records, cpu_family(16 if "AVX-512" in device else 8) if target == "intel/cpu" else family_of(target), device


@each_log
def test_every_record_is_offered_on_its_device_and_on_no_other(log):
    records, family, device = opened(log)
    here, elsewhere = Tuned(family, device), Tuned(family, device + " 2")
    for record in records:
        workload, config = Workload.from_json(record["workload"]), lookup.config_from_json(record["config"])
        assert lookup.declines_config(workload, config, family) is None
        assert config in here.shipped(workload)
        assert elsewhere.shipped(workload) == []


@each_log
def test_a_fitted_table_is_not_overruled_for_a_workload_left_out(log):
    _, family, device = opened(log)
    histories = Tuned(family, device).histories
    predictor = Predictor(family, histories)
    assert histories and not any(map(predictor.predict, histories))


@pytest.mark.slow
@each_log
@pytest.mark.parametrize("name", frontend.networks.NAMES)
def test_a_built_in_network_is_covered(log, name):
    _, family, device = opened(log)
    module = to_functions(Chooser(family, Tuned(family, device)))(network(name).module)
    origins = {Choice.of(func).origin for symbol, func in module.functions_items() if symbol.name_hint != "main"}
    assert origins == {"tuned"}
