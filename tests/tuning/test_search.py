"""On made-up times, so that the search alone is tested."""

import numpy as np

from topi_intel.kernels import lookup
from topi_intel.target import family_of
from topi_intel.tuning.search import BATCH, Search
from topi_intel.workloads import Conv2d

FAMILY = family_of("intel/xe2")
CONV = Conv2d((1, 256, 14, 14), (256, 256, 3, 3), padding=1)
OTHER = Conv2d((1, 128, 28, 28), (192, 128, 3, 3), padding=1)


def seconds(config):
    """One basin in one template, and a region that fails."""
    if config.split == 8:
        return None
    distance = abs(config.blocks - 3) + abs(np.log2(config.pixels / 7)) + abs(np.log2(config.split / 2)) / 2
    return 1 + distance / 3 + 0.4 * (config.template != "conv2d_pixels")


def test_it_finds_the_best_of_a_large_space_and_repeats_nothing():
    space = lookup.space(CONV, FAMILY)
    assert len(space) > 4 * 64
    for seed in range(3):
        search, tried = Search(FAMILY, seed), []
        while len(tried) < 64:
            batch = search.propose(CONV, [config for config in space if config not in tried], BATCH)
            for config in batch:
                search.observe(CONV, config, seconds(config))
            tried += batch
        assert len(set(tried)) == 64
        assert min(filter(None, map(seconds, tried))) == min(filter(None, map(seconds, space)))


def test_it_learns_from_other_workloads():
    search, space = Search(FAMILY), lookup.space(CONV, FAMILY)
    for config in lookup.space(OTHER, FAMILY):
        search.observe(OTHER, config, 100 * (seconds(config) or 0) or None)
    first = [seconds(config) or np.inf for config in search.propose(CONV, space, BATCH)]
    assert np.median(first) <= np.quantile(list(filter(None, map(seconds, space))), 0.1)


def test_the_first_batch_is_seeded_and_has_every_template():
    space = lookup.space(CONV, FAMILY)
    first, again, other = (Search(FAMILY, seed).propose(CONV, space, BATCH) for seed in (1, 1, 2))
    assert first == again != other
    assert {config.template for config in first} == {config.template for config in space}
    assert Search(FAMILY).propose(CONV, space[:3], BATCH) == space[:3]
