"""The order of trials, on made-up times."""

import pytest

from tests.support.tools import needs_tools
from topi_intel.choices.history import History
from topi_intel.choices.predictions import Predictor
from topi_intel.choices.records import Record
from topi_intel.choices.tables import hand_written
from topi_intel.kernels import lookup
from topi_intel.target import family_of
from topi_intel.tuning.budget import Task
from topi_intel.tuning.order import Order
from topi_intel.tuning.ranking import by_estimate
from topi_intel.tuning.search import BATCH, Search
from topi_intel.tuning.subject import Layer
from topi_intel.workloads import Conv2d, Dense

FAMILY = family_of("intel/portable")
SECONDS = {
    Conv2d((1, channels, size, size), (channels, channels, 1, 1)): seconds
    for channels, size, seconds in [(128, 8, 100), (64, 16, 50), (256, 4, 5), (64, 8, 0.01)]
}


def run(rounds, rank=None):
    """Each round's workload and configs. Any config with more sums than the table's is the faster for it."""
    tasks = []
    for workload, seconds in SECONDS.items():
        table, space = hand_written(workload, FAMILY), lookup.space(workload, FAMILY)
        tasks.append(Task(workload, Layer((table,), (0,), 1), seconds, History(), [table], space))
    search = Search(FAMILY)
    order, done = Order(tasks, search, Predictor(FAMILY, {task.workload: task.history for task in tasks}), rank), []
    for _ in range(rounds):
        task, configs = order.next_trials(64, BATCH)
        for config in configs:
            seconds = task.seconds * (1 if config in task.seeds else 0.2 + 1 / (config.blocks * config.pixels))
            task.history.records.append(Record("made up", FAMILY.name, task.workload, config, seconds))
            search.observe(task.workload, config, seconds)
        done.append((task, configs, task.history.fastest()[0].config))
    return tasks, done


def test_winners_spread_before_any_search_goes_deep():
    tasks, done = run(12)
    (first, pioneers, winner), (second, configs, _), (third, *_), *deep = done
    assert [first, second, third] == tasks[:3] and len(pioneers) == BATCH
    assert configs[:2] == [*second.seeds, lookup.template_of(winner).fit(second.workload, winner)] and len(configs) == 3
    assert tasks[0].done() > tasks[1].done() > tasks[2].done() > tasks[3].done() == 0
    assert all(len(task.history.trials()) == len(task.history.records) for task in tasks)


def test_a_workload_with_nothing_to_borrow_starts_from_a_ranking():
    ranked = []
    _, ((task, configs, _), _) = run(2, lambda _, configs: ranked.append(sorted(configs, key=str)) or ranked[-1])
    assert len(ranked) == 1 and len(ranked[0]) > BATCH
    assert configs == [*task.seeds, *ranked[0][: BATCH - 1]]


@needs_tools
@pytest.mark.parametrize(("target", "first"), [("intel/arc-b580", 1), ("intel/xe-lp", 0)])
def test_the_estimate_ranks_configs_where_there_is_one(target, first):
    configs = [lookup.config_from_json({"template": "dense", "blocks": n, "pixels": n * n}) for n in (1, 2)]
    assert by_estimate(Dense((256, 256), (512, 256)), configs, family_of(target))[0] == configs[first]
