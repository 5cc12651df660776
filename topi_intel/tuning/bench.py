"""Measuring on a device of this machine, through child processes."""

from __future__ import annotations

import functools
import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .. import registry
from ..dtypes import as_bits
from ..errors import Error
from ..kernels.base import Config
from ..runtime import Kernel, Plan
from ..runtime.launches import example_launches
from ..support.processes import Child, Failure, Pool, cores
from ..workloads import Workload
from . import building, running
from .running import Site

_MOST_BUILDERS = 8
_BUILD_SECONDS = 60.0
_SLOWEST_FLOPS = 1e8
"""A trial's passes get this rate on top of the timeout, so that a large layer does not count as hung."""


@dataclass(frozen=True)
class Batch:
    """Candidates for one workload."""

    workload: Workload
    configs: tuple[Config, ...]
    best: float | None = None
    """The seconds to beat."""
    evict: int = 0
    """Bytes to read before each pass, to leave the weights as cold as they are in their network."""
    timeout: float = 10.0

    @property
    def patience(self) -> float:
        """Seconds after which a trial has hung."""
        return self.timeout + self.workload.flops / _SLOWEST_FLOPS


Trial = tuple[Workload, Config, float | Failure]


class Bench(Protocol):
    """Somewhere to measure."""

    site: Site

    def slots(self) -> int:
        """How many batches it can measure at once."""

    def measure(self, batches: Sequence[Batch]) -> Iterator[Trial]:
        """Each candidate's seconds or failure, as soon as it is known."""

    def contest(self, plans: Sequence[Plan], seconds: float, share: float) -> list[np.ndarray | Failure]:
        """Time plans in turn for about `seconds`; see `running.race`.

        Each must agree with the first within `share` of the largest output. If the first fails, that is an `Error`.
        """

    def close(self) -> None: ...


def _fingerprint(workload: Workload, plan: Plan) -> bytes:
    launches = [(kernel.source, kernel.args, kernel.global_size, kernel.local_size) for kernel in plan.kernels]
    digest = hashlib.sha256(repr((workload, launches)).encode())
    for array in plan.constants.values():
        digest.update(as_bits(np.ascontiguousarray(array)).data)
    return digest.digest()


class LocalBench:
    """Builds on every core, then times one candidate at a time while nothing else runs."""

    def __init__(self, device: int | str | None = None, target: str | None = None) -> None:
        try:
            self._scratch = tempfile.mkdtemp(prefix="topi-intel-")
        except OSError as error:
            raise Error(f"cannot make a temporary folder: {error}; make room, or set TMPDIR") from error
        self._runner = Child(running.prepare, self._scratch)
        prepare = functools.partial(building.prepare, registry.additions())
        self._builders = Pool(min(cores(), _MOST_BUILDERS), prepare, self._scratch)
        self._known: dict[tuple[bytes, int], float | Failure] = {}
        self._built: set[str] = set()
        try:
            self.site = self._runner.call(_BUILD_SECONDS, running.describe, device, target)
        except Failure as failure:
            self.close()
            raise Error(failure.detail) from None
        except BaseException:
            self.close()
            raise

    def slots(self) -> int:
        return 1

    def lower(self, builder: Child, workload: Workload, config: Config) -> Plan:
        """A candidate's plan."""
        return builder.call(_BUILD_SECONDS, building.lower, workload, config, self.site.family)

    def _candidate(self, builder: Child, job: tuple[Batch, Config]) -> Plan:
        batch, config = job
        plan = self.lower(builder, batch.workload, config)
        kernels = [(kernel.name, kernel.source) for kernel in plan.kernels]
        builder.call(_BUILD_SECONDS, building.build, self.site.index, kernels, self.site.family)
        builder.call(_BUILD_SECONDS, building.finish, self.site.index, plan.kernels)
        return plan

    def measure(self, batches: Sequence[Batch]) -> Iterator[Trial]:
        plans = self._builders.map(self._candidate, [(batch, config) for batch in batches for config in batch.configs])
        for batch in batches:
            best = batch.best
            for config in batch.configs:
                plan = plans.pop(0)
                result = plan if isinstance(plan, Failure) else self._trial(batch, plan, best)
                if not isinstance(result, Failure):
                    best = min(result, best or result)
                yield batch.workload, config, result

    def _trial(self, batch: Batch, plan: Plan, best: float | None) -> float | Failure:
        key = _fingerprint(batch.workload, plan), batch.evict
        if key not in self._known:
            arguments = self.site.index, batch.workload, plan, best, batch.evict
            try:
                self._known[key] = self._runner.call(batch.patience, running.trial, *arguments)
            except Failure as failure:
                self._runner.kill()  # A kernel that went wrong may have damaged the process that ran it.
                self._known[key] = failure
        return self._known[key]

    def contest(self, plans: Sequence[Plan], seconds: float, share: float) -> list[np.ndarray | Failure]:
        def build(builder: Child, kernel: Kernel) -> None:
            builder.call(_BUILD_SECONDS, building.build, self.site.index, [(kernel.name, kernel.source)], None)
            builder.call(_BUILD_SECONDS, building.finish, self.site.index, [kernel])

        # This only fills the cache. A source that fails here fails again when its plan enters.
        kernels = {kernel.source: kernel for plan in plans for kernel in plan.kernels}
        self._builders.map(build, [kernel for source, kernel in kernels.items() if source not in self._built])
        self._built.update(kernels)

        results: dict[int, np.ndarray | Failure] = {}
        while len(results) < len(plans):
            entrants, lap = [number for number in range(len(plans)) if number not in results], 0.0
            try:
                for number in entrants:
                    flops = sum(each.flops for each in example_launches(plans[number]))
                    patience = _BUILD_SECONDS + flops / _SLOWEST_FLOPS
                    lap += self._runner.call(patience, running.enter, self.site.index, plans[number], not number, share)
                tables = self._runner.call(_BUILD_SECONDS + seconds + 100 * lap, running.race, seconds)
                results.update(zip(entrants, tables, strict=True))
            except Failure as failure:
                self._runner.kill()
                if number == 0:
                    raise Error(f"the untuned model does not run on {self.site.identity}: {failure.detail}") from None
                results[number] = failure
        return [results[number] for number in range(len(plans))]

    def close(self) -> None:
        self._runner.close()
        self._builders.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
