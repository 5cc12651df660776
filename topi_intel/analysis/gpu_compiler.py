"""What Intel's GPU compiler makes of a model's kernels. It needs no GPU, and gives counts, never times."""

from __future__ import annotations

import collections
import dataclasses
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Error
from ..files import PathLike, atomic_write
from ..runtime import Model
from ..runtime.plan import Kernel
from ..target import KEY, Family, family_of
from ..text import table
from . import assembly, ocloc

__all__ = ["KernelReport", "Report", "report", "spills"]

_CHIPS = {
    "intel/gen9": ocloc.Chip("skl", "9"),
    "intel/xe-lp": ocloc.Chip("tgllp", "12p1"),
    "intel/xe-hpg": ocloc.Chip("dg2-g10", "12p71"),
    "intel/xe2": ocloc.Chip("pvc", "12p72"),
}
_STAND_INS = {"intel/xe2": "a stand-in with the same register width: this compiler has no Xe2"}
_USUAL = "intel/xe-lp"
"""The GPU for a target that names none."""
_log = logging.getLogger("topi_intel")


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel."""

    name: str
    launches: int
    flops: int
    """Of all its launches."""
    threads: int
    """Hardware threads in a launch."""
    simd: int
    spills: bool
    scratch: int
    """Bytes of memory a thread, for spills and for private arrays that did not stay in registers."""
    block_reads: int
    """Block-read messages in the code. A wide read may take several."""
    instructions: int
    loop_instructions: int
    multiply_add_share: float
    """Float multiply-adds' share of the instructions in the loop that holds most of them."""
    source: str = field(repr=False)
    assembly: str = field(repr=False)
    tir: str | None = field(repr=False)
    """As the code generator got it; None for a model that was compiled earlier."""


@dataclass(frozen=True)
class Report:
    """A model's kernels on one GPU. Printing it gives a table."""

    target: str
    gpu: str
    """The family whose machine code was counted."""
    kernels: tuple[KernelReport, ...]

    @property
    def compiled_for(self) -> str:
        """The device that ocloc was given, with a note if it stands in for another."""
        return _CHIPS[self.gpu].device + (f" ({_STAND_INS[self.gpu]})" if self.gpu in _STAND_INS else "")

    @property
    def multiply_add_share(self) -> float:
        """The kernels' shares, averaged by their operations."""
        total = sum(kernel.flops for kernel in self.kernels)
        return sum(kernel.flops * kernel.multiply_add_share for kernel in self.kernels) / max(total, 1)

    def to_json(self) -> dict[str, Any]:
        """All but the code."""
        names = [entry.name for entry in dataclasses.fields(KernelReport) if entry.repr]
        return {
            "target": self.target,
            "gpu": self.gpu,
            "compiled_for": self.compiled_for,
            "multiply_add_share": self.multiply_add_share,
            "kernels": [{name: getattr(kernel, name) for name in names} for kernel in self.kernels],
        }

    def dump(self, folder: PathLike) -> None:
        """Write each kernel as NAME.tir, NAME.cl and NAME.asm."""
        make_folder(folder)
        seen: collections.Counter[str] = collections.Counter()
        for kernel in self.kernels:
            stem = re.sub(r"\W", "_", kernel.name)[:200]
            seen[stem] += 1
            stem += f"-{seen[stem]}" if seen[stem] > 1 else ""
            for suffix, text in {"tir": kernel.tir, "cl": kernel.source, "asm": kernel.assembly}.items():
                if text is not None:
                    atomic_write(Path(folder, f"{stem}.{suffix}"), text, durable=False)

    def __str__(self) -> str:
        header = ["kernel", "launches", "threads", "SIMD", "spills", "scratch", "block reads", "loop", "multiply-adds"]
        rows = [
            [
                *(k.name, k.launches, k.threads, k.simd, "yes" if k.spills else "no", k.scratch, k.block_reads),
                *((k.loop_instructions, f"{k.multiply_add_share:.0%}") if k.multiply_add_share else ("-", "-")),
            ]
            for k in self.kernels
        ]
        return (
            f"kernels of {self.target}, compiled for {self.compiled_for}\n{table(header, rows, '<>>>>>>>>')}\n"
            f"{sum(kernel.spills for kernel in self.kernels)} of {len(self.kernels)} kernels spill; multiply-adds are "
            f"{self.multiply_add_share:.1%} of the main loops' instructions, averaged by operations"
        )


def make_folder(folder: PathLike) -> None:
    """Make sure of a folder to dump into."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {os.fspath(folder)!r}: {error.strerror}; choose another") from error


def spills(source: str, family: Family | str) -> bool | None:
    """Whether a kernel spills registers on the family's GPUs; for `intel_graphics`, on any of Gen9 to Xe-HPG.

    None where that cannot be known: ocloc is missing or cannot build it, or the family is no Intel GPU.
    """
    name = family_of(family).name
    gpus = [gpu for gpu in _CHIPS if gpu == name or (name == KEY and gpu not in _STAND_INS)]
    try:
        return any(ocloc.spilled(source, _CHIPS[gpu]) for gpu in gpus) if gpus else None
    except Error:
        return None


def _gpu_for(target: str, gpu: str | None) -> str:
    if gpu is None and not family_of(target).gpu:
        raise Error(f"{target} is not a GPU's target; choose one of {KEY}, {', '.join(_CHIPS)}")
    gpu = gpu or (target if target in _CHIPS else _USUAL)
    if gpu not in _CHIPS:
        raise Error(f"unknown GPU family {gpu!r}; choose one of {', '.join(_CHIPS)}")
    return gpu


def _compile(source: Any, options: Mapping[str, Any]) -> tuple[Model, dict[str, str]]:
    """The model, and its kernels' TIR by name."""
    from .. import api
    from ..lowering.launches import recording

    with recording() as launches:
        model = api.compile(source, **options)
    return model, {launch.name: launch.tir.script() for launch in launches}


def _kernels(model: Model, chip: ocloc.Chip, tir: Mapping[str, str]) -> Iterator[KernelReport]:
    groups: dict[str, list[Kernel]] = {}
    for kernel in model.kernels:
        groups.setdefault(kernel.source, []).append(kernel)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        binaries = pool.map(lambda source: ocloc.binary(source, chip), groups)
        for done, (launches, binary) in enumerate(zip(groups.values(), binaries, strict=True), 1):
            _log.info("running Intel's GPU compiler", extra={"progress": (done, len(groups))})
            kernel, counts = launches[0], assembly.count(binary.assembly)
            group = math.prod(kernel.local_size)
            yield KernelReport(
                name=kernel.name,
                launches=len(launches),
                flops=sum(launch.flops for launch in launches),
                threads=math.prod(kernel.global_size) // group * math.ceil(group / binary.simd),
                simd=binary.simd,
                spills=binary.spilled,
                scratch=binary.scratch,
                block_reads=counts.block_reads,
                instructions=counts.instructions,
                loop_instructions=counts.loop_instructions,
                multiply_add_share=counts.multiply_add_share,
                source=kernel.source,
                assembly=binary.assembly,
                tir=tir.get(kernel.name),
            )
    finally:
        pool.shutdown(cancel_futures=True)


def report(source: Any, *, target: Any = None, gpu: str | None = None, **options: Any) -> Report:
    """Build each kernel of a `Model`, or of anything that `topi_intel.compile` takes, for an Intel GPU.

    `target`, by default `intel_graphics`, and further options go to `topi_intel.compile`. `gpu` is the family whose
    machine code is counted: by default the target's own, and Xe-LP for a target that runs on several.
    """
    compiled = isinstance(source, Model)
    if compiled and (target is not None or options):
        raise Error("the model is already compiled, so only `gpu` can be given")
    name = source.target if compiled else family_of(KEY if target is None else target).name
    gpu = _gpu_for(name, gpu)
    ocloc.require("ocloc", "iga64")
    model, tir = (source, {}) if compiled else _compile(source, {**options, "target": name})
    return Report(name, gpu, tuple(_kernels(model, _CHIPS[gpu], tir)))
