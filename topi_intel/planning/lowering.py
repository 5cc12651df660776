"""Schedules and lowers the functions that a plan calls: through a cache, and with the help of other processes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

import msgspec
import tvm
from tvm import s_tir, tirx

from ..errors import reporting_failure_in
from ..graph.fusion.scheduling import scheduled
from ..ir import BOUNDS, CUTS_CHANNELS, GUARD, JOINS_CHANNELS, ROUTINE
from ..kernels.function import Choice
from ..kernels.lookup import template_of
from ..lowering.launches import Program, lower
from ..shapes.symbolic import size_variables
from ..support.cache import KERNELS, is_bypassed, key_of
from ..support.processes import Child, Failure, Pool
from ..support.versions import compiler_version
from ..target import Family

# A helper takes seconds to import TVM.
_WORTH_SHARING_FUNCTIONS = 6
_PATIENCE_SECONDS = 5.0
_LOWER_SECONDS = 600.0


@dataclass(frozen=True)
class Lowered:
    """A function as launches, with what the plan reports of each."""

    program: Program
    choice: Choice | None
    flops: tuple[int, ...]


@dataclass(frozen=True)
class _Job:
    """A scheduled function. Its text covers whatever made it, a user's own template included."""

    func: tirx.PrimFunc
    name: str
    family: Family
    stages: tuple[str, ...]
    check: bool

    def run(self) -> Program:
        with reporting_failure_in(f"the lowering of {self.name}"):
            return lower(self.func, self.name, self.family, stages=self.stages, check=self.check, tagged=True)

    def key(self, version: str, choice: Choice | None) -> str:
        text = tvm.ir.save_json(self.func)
        if choice is not None:  # Whether a config was tuned makes no difference to its code.
            text = text.replace(json.dumps(choice.dumps()), "")
        return key_of(version, text, self.name, json.dumps([self.family.to_json(), self.stages, self.check]))


def _stem(name: str, choice: Choice | None) -> str:
    """A kernel's name, without what its module added to tell it from its namesakes."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", name)
    if choice is None:
        return "generic_" + name.rstrip("0123456789")
    name = re.sub(r"_v\d+$", "", name)
    return f"k_{name}" if name.isalpha() else name


def _import_compiler() -> None:
    """A helper's setup: finding this function has imported all that it needs."""


class Lowerer:
    """Lowers the functions of one plan. `on_source` gets each kernel as soon as it exists, in any thread."""

    def __init__(
        self, family: Family, *, check: bool = False, helpers: int = 0, on_source: Callable[[str], None] | None = None
    ) -> None:
        self.family, self._check, self._on_source = family, check, on_source
        self._version = None if is_bypassed() else compiler_version()
        self._helpers = helpers if self._version else 0
        self._pool: Pool | None = None
        self._jobs: dict[tirx.PrimFunc, tuple[_Job, str, Choice | None]] = {}
        self._programs: dict[str, Program] = {}
        self._away: dict[str, Future[Program | Failure]] = {}
        self._misses = 0

    def begin(self, name: str, func: tirx.PrimFunc) -> None:
        """Lower a function ahead of need, or have an idle helper do it."""
        if JOINS_CHANNELS in func.attrs or CUTS_CHANNELS in func.attrs or is_bypassed():
            return
        job, key, _ = self._job(name, func)
        if key in self._away or self._known(key):
            return
        self._misses += 1
        if self._helpers and self._misses == _WORTH_SHARING_FUNCTIONS:
            self._pool = Pool(self._helpers, _import_compiler)
        if self._pool is not None and self._pool.has_idle_child():
            self._away[key] = self._pool.submit(lambda child, job: self._run_away(child, job, key), job)
        else:
            self._keep(key, job.run())

    def finish(self, name: str, func: tirx.PrimFunc) -> Lowered:
        """One function of a module, scheduled and lowered."""
        job, key, choice = self._job(name, func)
        if key in self._away:
            away = self._away.pop(key)
            if not away.cancel():
                wait([away], _PATIENCE_SECONDS)
        program = self._known(key) or self._keep(key, job.run())
        if choice is None:
            flops, main = (
                0
                if ROUTINE in func.attrs or size_variables(func)
                else int(s_tir.analysis.estimate_tir_flops(func.body)),
                0,
            )
        else:
            flops = 0 if choice.copies else choice.workload.flops
            main = min(job.stages.index("product"), len(program.launches) - 1) if "product" in job.stages else 0
        return Lowered(program, choice, tuple(flops * (index == main) for index in range(len(program.launches))))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _job(self, name: str, func: tirx.PrimFunc) -> tuple[_Job, str, Choice | None]:
        if func not in self._jobs:
            choice = Choice.of(func)
            stages = tuple(template_of(choice.config).stages(choice.config)) if choice else ()
            with reporting_failure_in(f"the schedule of {name}"):
                ready = scheduled(func, self.family).without_attr("global_symbol")
                # Bounds name their node, and would keep equal layers from sharing their code.
                ready = ready.without_attr(BOUNDS).without_attr(GUARD)
            job = _Job(ready, _stem(name, choice), self.family, stages, self._check)
            self._jobs[func] = job, job.key(self._version or "", choice), choice
        return self._jobs[func]

    def _run_away(self, child: Child, job: _Job, key: str) -> Program:
        return self._keep(key, child.call(_LOWER_SECONDS, job.run))

    def _known(self, key: str) -> Program | None:
        if key not in self._programs and self._version and (stored := KERNELS.read(key)):
            self._note(key, msgspec.json.decode(stored, type=Program))
        return self._programs.get(key)

    def _keep(self, key: str, program: Program) -> Program:
        if self._version:
            KERNELS.write(key, msgspec.json.encode(program))
        self._note(key, program)
        return program

    def _note(self, key: str, program: Program) -> None:
        self._programs[key] = program
        if self._on_source is not None:
            for launch in program.launches:
                self._on_source(launch.source)
