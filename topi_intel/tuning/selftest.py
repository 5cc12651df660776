"""Every template on one device: checked against its reference, timed, and written to one file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyopencl as cl

from .. import __version__, registry
from ..analysis.estimate import estimate_on
from ..analysis.roofline import Roofline, measure_roofline
from ..errors import Error
from ..kernels.base import Config
from ..kernels.composite import PartsConfig
from ..runtime import Device, Kernel, Plan, find_device
from ..runtime.launches import launches_of
from ..runtime.programs import build_programs
from ..support.files import PathLike, atomic_write, check_writable
from ..support.processes import Child, Failure
from ..support.text import printable, table
from ..target import Family, family_of
from ..workloads import Workload
from . import building, running
from .examples import example
from .report import title

VERSION = 1
RIGHT, NOT_RUN = "right", "not run"
_SPARE_SECONDS = 5.0
"""For ending a child and starting the next, which no timeout covers."""
_PATH = re.compile(r"""(?:[A-Za-z]:\\|(?<![\w.])/)[^'"\n:]*[/\\]""")
logger = logging.getLogger("topi_intel")


@dataclass(frozen=True)
class Row:
    """One template in one type."""

    workload: Workload
    config: Config
    result: str = NOT_RUN
    """`right`, `not run`, or a failure as tuning logs name it."""
    detail: str | None = None
    seconds: float | None = None
    share_of_peak: float | None = None
    spilled_bytes: int | None = None
    """None where the driver does not say."""
    estimate: dict[str, Any] | None = None
    """What `inspect` estimates for the timed launches, on a GPU that it covers."""

    @property
    def gflops(self) -> float | None:
        return self.seconds and self.workload.flops / self.seconds / 1e9

    def to_json(self) -> dict[str, Any]:
        described = {"workload": self.workload.to_json(), "config": self.config.to_json(), "gflops": self.gflops}
        return {"template": self.config.template, "dtype": self.workload.dtype, **vars(self), **described}

    def cells(self) -> list[object]:
        figures = self.seconds and self.seconds * 1e3, self.gflops, self.share_of_peak, self.spilled_bytes
        shown = [
            "-" if x is None else format(x, how) for x, how in zip(figures, (".3f", ".1f", ".0%", "d"), strict=True)
        ]
        return [self.config.template, self.workload.dtype, title(self.workload), *shown, self.result]


@dataclass
class SelfTest:
    """Printing it gives the table."""

    device: Device
    target: str
    rows: list[Row]
    roofline: Roofline | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether every row ran, and was right."""
        return all(row.result == RIGHT for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        """The file's contents. They name no user, host or folder."""
        facts = {name: value for name, value in vars(self.device).items() if name != "handle"}
        facts |= {"extensions": sorted(self.device.extensions), "limits": vars(self.device.limits)}
        versions = {name: importlib.metadata.version(name) for name in ("pyopencl", "numpy")}
        return {
            "topi_intel_selftest": VERSION,
            "versions": {"topi-intel": __version__, "python": platform.python_version(), **versions},
            "system": f"{platform.system()} {platform.machine()}",
            "device": facts | self.device.report(),
            "target": self.target,
            "roofline": self.roofline and vars(self.roofline),
            "passed": self.passed,
            "notes": self.notes,
            "rows": [row.to_json() for row in self.rows],
        }

    def __str__(self) -> str:
        header = ["template", "type", "workload", "ms", "GFLOP/s", "of peak", "spilled", "result"]
        lines = [f"{row.config.template}, {row.workload.dtype}: {row.detail}" for row in self.rows if row.detail]
        lines += [*self.notes, f"Measured on {self.device.label}, driver {self.device.driver}, target {self.target}"]
        if self.roofline:
            lines.append(
                f"Peaks: {self.roofline.peak_gflops:.0f} GFLOP/s in float32, {self.roofline.bandwidth_gbs:.0f} GB/s"
            )
        lines.append(f"{sum(row.result == RIGHT for row in self.rows)} of {len(self.rows)} are right")
        return "\n".join([table(header, [row.cells() for row in self.rows], "<<<>>>>"), "", *map(printable, lines)])


def _rows(device: Device, family: Family, names: Sequence[str] | None) -> Iterator[Row]:
    known = registry.templates()
    if unknown := [name for name in names or () if name not in known]:
        raise Error(f"unknown template {unknown[0]!r}; there are {', '.join(known)}")
    dtypes = ["float32", *["float16"] * ("cl_khr_fp16" in device.extensions), "int8"]
    for name in dict.fromkeys(names or (name for name in known if name != PartsConfig.template)):
        if (reason := known[name].declines_family(family)) and names:
            raise Error(f"{name} cannot run here: {reason}; give a target that has them")
        for dtype in () if reason else dtypes:
            if found := example(known[name], dtype, family):
                yield Row(*found)


def _build(index: int, workload: Workload, config: Config, family: Family) -> tuple[Plan, int | None]:
    """A builder's job: the plan, with its binaries in the cache, and the most that one of its kernels spills."""
    plan, device = building.lower(workload, config, family), find_device(index)
    building.build(index, [(kernel.name, kernel.source) for kernel in plan.kernels], None)
    programs = build_programs([kernel.source for kernel in plan.kernels], device)
    spills = [building.spilled_bytes(cl.Kernel(programs[k.source], k.name), device) for k in plan.kernels]
    return plan, max((size for size in spills if size is not None), default=None)


def _estimate(index: int, workload: Workload, plan: Plan) -> dict[str, Any]:
    """A builder's job. A trial repeats its launches on the same buffers, so all of them are in the cache."""
    timed = [launch for launch in launches_of(plan, {}) if running.computes(workload, launch)]
    return estimate_on(find_device(index), timed, cached=("input", "output", "weight", "temporary")).to_json()


def _impersonal(text: str) -> str:
    """A message without the folders of its paths."""
    return _PATH.sub("", text.replace(os.path.expanduser("~") + os.sep, os.sep))


def _check_output(path: PathLike) -> None:
    check_writable(path)
    if os.path.isfile(path) and os.path.getsize(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if b"topi_intel_selftest" in file.read(64):
                return
        raise Error(f"{os.fspath(path)!r} exists and is not the result of a selftest; choose another name")


def selftest(
    output: PathLike | None = None,
    *,
    device: Device | int | str | None = None,
    target: Any = None,
    templates: Sequence[str] | None = None,
    timeout: float = 30.0,
    time_limit: float = 285.0,
) -> SelfTest:
    """Run each template, in each type that it and the device have, in child processes.

    `output` is written after every row, so it survives a machine that a kernel has frozen.
    """
    deadline = time.monotonic() + time_limit
    if output is not None:
        _check_output(output)
    found = find_device(device)
    family = found.family if target is None else family_of(target)
    test = SelfTest(found, family.name, list(_rows(found, family, templates)))
    if not test.rows:
        raise Error("there is nothing to run, as these templates take none of their operators' `examples`")

    def patience(seconds: float) -> float:
        return max(0.1, min(seconds, deadline - time.monotonic() - _SPARE_SECONDS))

    def save() -> None:
        if output is not None:
            atomic_write(output, json.dumps(test.to_json(), indent=1) + "\n")

    def run(row: Row) -> Row:
        try:
            plan, spilled = builder.call(patience(4 * timeout), _build, found.index, row.workload, row.config, family)
            row = dataclasses.replace(row, spilled_bytes=spilled)
            seconds = runner.call(patience(timeout), running.trial, found.index, row.workload, plan, None, 0)
        except Failure as failure:
            runner.kill()  # A kernel that went wrong may have damaged the process that ran it.
            if failure.kind == "timeout" and patience(timeout) <= 0.1:
                return row
            return dataclasses.replace(row, result=failure.kind, detail=_impersonal(failure.detail))
        main: Kernel = max(plan.kernels, key=lambda kernel: kernel.flops)
        share = row.workload.flops / seconds / 1e9 / test.roofline.peak_of(main) if test.roofline else None
        row = dataclasses.replace(row, result=RIGHT, seconds=seconds, share_of_peak=share)
        plans[row.workload, row.config] = plan
        return row

    def add_estimates() -> None:
        """These come last, since they need no GPU and can be worked out again from the file."""
        for index, row in enumerate(test.rows):
            if plan := plans.get((row.workload, row.config)):
                estimate = builder.call(patience(4 * timeout), _estimate, found.index, row.workload, plan)
                test.rows[index] = dataclasses.replace(row, estimate=estimate)

    plans: dict[tuple[Workload, Config], Plan] = {}
    prepare = functools.partial(building.prepare, registry.additions())
    with contextlib.closing(Child(prepare)) as builder, contextlib.closing(Child(running.prepare)) as runner:
        save()
        logger.info("Measuring the peaks of %s", printable(found.label))
        try:
            test.roofline = runner.call(patience(60), measure_roofline, found.index)
        except Failure as failure:
            test.notes.append(f"The peaks could not be measured: {_impersonal(str(failure))}")
        for index, row in enumerate(test.rows):
            if patience(timeout) <= 0.1:
                break
            logger.info(
                "%s, %s", row.config.template, row.workload.dtype, extra={"progress": (index + 1, len(test.rows))}
            )
            test.rows[index] = run(row)
            save()
        try:
            if found.kind == "gpu":
                add_estimates()
        except (Error, Failure) as failure:
            test.notes.append(f"Estimates are missing: {_impersonal(str(failure))}")
    if any(row.result == NOT_RUN for row in test.rows):
        test.notes.append(f"The limit of {time_limit:g} s left rows undone; give a longer --time-limit")
    save()
    return test
