"""Whatever a table chooses, the search can reach and vary."""

import pytest

from topi_intel import registry
from topi_intel.choices.tables import hand_written
from topi_intel.kernels import lookup
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.tuning.examples import example
from topi_intel.workloads import Conv2d


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES.values(), cpu_family(8)], ids=lambda family: family.table)
def test_a_tables_choice_is_in_its_space(family):
    templates = [template for template in registry.templates().values() if not template.declines_family(family)]
    for index, template in enumerate(templates):
        dtypes = ["float32", "float16", "int8"]
        found = (example(template, dtype, family) for dtype in dtypes[index % 3 :] + dtypes)
        workload, config = next(filter(None, found))
        assert config in template.space(workload, family)


def test_a_tables_values_join_the_grid():
    conv, portable = Conv2d((1, 256, 4, 4), (256, 256, 1, 1)), FAMILIES["intel/portable"]
    assert hand_written(conv, portable) in lookup.space(conv, portable)
    assert any((c.share, c.unroll, c.blocks) == ("line", 4, 4) for c in lookup.space(conv, portable))
    assert any(config.unroll == 8 for config in lookup.space(conv, cpu_family(16)))
