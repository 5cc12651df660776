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
from topi_intel.workloads import Composite, Workload

each_log = pytest.mark.parametrize("log", sorted(data_folder("tuning_logs").glob("*.jsonl")), ids=lambda log: log.stem)
NOT_REACHED = {"intel-xeon-2.6ghz-avx512": 3, "intel-xeon-2ghz-avx512": 15}
"""Workloads of the built-in networks that a log's runs had no time for."""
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
@pytest.mark.parametrize("given", [True, False], ids=["given", "shipped"])
def test_the_built_in_networks_use_every_record(log, given):
    """Unless a log is given by name, its records of layers yield to a composite that is expected to be faster."""
    _, family, device = opened(log)
    recorded, tuned = Tuned(family, device).histories.keys(), Tuned(family, device, log if given else None)
    origins = {}
    for name in frontend.networks.NAMES:
        module = to_functions(Chooser(family, tuned))(network(name).module)
        choices = (Choice.of(func) for symbol, func in module.functions_items() if symbol.name_hint != "main")
        origins |= {choice.workload: choice.origin for choice in choices}
    parts = {part for workload in origins if isinstance(workload, Composite) for part in workload.parts()}
    used = {workload for workload, origin in origins.items() if origin == "tuned"}
    assert used | (set() if given else parts & recorded) == recorded
    layers = parts | {workload for workload in origins if not isinstance(workload, Composite)}
    assert len(layers) - len(recorded) == NOT_REACHED.get(log.stem, 0)
