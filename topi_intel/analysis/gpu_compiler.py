"""What Intel's GPU compiler makes of a model's kernels. It needs no GPU, and gives counts and an estimate."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Error
from ..runtime import Model
from ..runtime.launches import Launch, example_launches
from ..support.files import PathLike, atomic_write
from ..support.text import table
from ..target import GPUS, KEY, Family, family_of
from . import assembly, ocloc
from .estimate import Estimate, estimate

__all__ = ["KernelReport", "Report", "report", "spills"]

_CHIPS = {gpu.chip: gpu.family for gpu in GPUS.values()}
"""The family of each device, as ocloc names them. A family's first is its default."""
_STAND_INS = {"intel/xe2": "pvc"}
"""For an old compiler, a device with the same registers."""
_USUAL = "intel/xe-lp"
"""The GPU for a target that names none."""


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. Open sizes count as in a run that is given no inputs."""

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
    dpas: int
    """Instructions of the matrix engines in the main loop."""
    others_per_dpas: float
    """The rest of that loop's instructions, messages to memory included, for each of them; 0 without any."""
    registers: int
    """Of a thread."""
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
    compiled_for: str
    """The device that ocloc was given, with a note if it stands in for another."""
    compiler: str
    _estimator: Callable[[], Estimate | str] = field(repr=False, compare=False)

    @functools.cached_property
    def _estimate(self) -> Estimate | str:
        return self._estimator()

    @property
    def estimate(self) -> Estimate | None:
        """Each launch's estimated time, worked out on first use. None for a GPU before Meteor Lake."""
        return self._estimate if isinstance(self._estimate, Estimate) else None

    @property
    def multiply_add_share(self) -> float:
        """The shares of the kernels without `dpas`, averaged by their operations."""
        return _average((k.flops, k.multiply_add_share) for k in self.kernels if not k.dpas)

    @property
    def dpas_share(self) -> float:
        """The share of all operations that is in kernels with `dpas`."""
        return _average((k.flops, k.dpas > 0) for k in self.kernels)

    @property
    def others_per_dpas(self) -> float:
        """Of the kernels with `dpas`, averaged by their operations."""
        return _average((k.flops, k.others_per_dpas) for k in self.kernels if k.dpas)

    def to_json(self) -> dict[str, Any]:
        """All but the code."""
        names = [entry.name for entry in dataclasses.fields(KernelReport) if entry.repr]
        return {
            "target": self.target,
            "gpu": self.gpu,
            "compiled_for": self.compiled_for,
            "compiler": self.compiler,
            "multiply_add_share": self.multiply_add_share,
            "dpas_share": self.dpas_share,
            "others_per_dpas": self.others_per_dpas,
            "kernels": [{name: getattr(kernel, name) for name in names} for kernel in self.kernels],
            "estimate": self.estimate and self.estimate.to_json(),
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
        has_dpas = any(kernel.dpas for kernel in self.kernels)
        header = ["kernel", "launches", "threads", "SIMD", "spills", "scratch", "block reads", "loop", "multiply-adds"]
        header += ["registers", "dpas", "others for each"] * has_dpas
        rows = []
        for k in self.kernels:
            row = [k.name, k.launches, k.threads, k.simd, "yes" if k.spills else "no", k.scratch, k.block_reads]
            row.append(k.loop_instructions if k.multiply_add_share or k.dpas else "-")
            row.append(f"{k.multiply_add_share:.0%}" if k.multiply_add_share and not k.dpas else "-")
            rows.append(row + [k.registers, k.dpas or "-", f"{k.others_per_dpas:.1f}" if k.dpas else "-"] * has_dpas)
        summary = f"multiply-adds are {self.multiply_add_share:.1%} of the main loops' instructions"
        if has_dpas:
            summary = (
                f"{self.dpas_share:.1%} of the operations are in kernels with dpas, whose main loops have "
                f"{self.others_per_dpas:.2f} other instructions for each"
            )
        return (
            f"kernels of {self.target}, compiled for {self.compiled_for} by {self.compiler}\n"
            f"{table(header, rows, '<'.ljust(len(header), '>'))}\n"
            f"{sum(k.spills for k in self.kernels)} of {len(self.kernels)} kernels spill; "
            f"{summary}, averaged by operations\n\n{self._estimate}"
        )


def _average(weighted: Iterable[tuple[int, float]]) -> float:
    pairs = list(weighted)
    return sum(weight * value for weight, value in pairs) / max(sum(weight for weight, _ in pairs), 1)


def make_folder(folder: PathLike) -> None:
    """Make sure of a folder to dump into."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {os.fspath(folder)!r}: {error.strerror}; choose another") from error


def spills(source: str, family: Family | str) -> bool | None:
    """Whether a kernel spills or uses private memory on the family's GPUs; for `intel_graphics`, on Gen9 to Xe-HPG.

    None where that cannot be known: ocloc is missing or cannot build it, or the family is no Intel GPU.
    """
    name, answers = family_of(family).name, []
    for gpu in ("intel/gen9", _USUAL, "intel/xe-hpg") if name == KEY else {name} & {*_CHIPS.values()}:
        with contextlib.suppress(Error):
            answers.append(ocloc.binary(source, _compiler_for(name, gpu)[1]).spilled)
    return any(answers) if answers else None


def _compiler_for(target: str, gpu: str | None) -> tuple[str, ocloc.Compiler]:
    """The family to count for, and its compiler."""
    families = dict.fromkeys(_CHIPS.values())
    if gpu is None and not family_of(target).gpu:
        raise Error(f"{target} is not a GPU's target; choose one of {', '.join([KEY, *families, *GPUS])}")
    gpu = gpu or (target if target in families or target in GPUS else _USUAL)
    wanted = GPUS[gpu].chip if gpu in GPUS else gpu
    for chip, family in _CHIPS.items():
        if wanted == family:
            return family, ocloc.find(chip, *filter(None, [_STAND_INS.get(family)]))
        if wanted in (chip, chip.partition("-")[0]):
            return family, ocloc.find(chip)
    raise Error(f"unknown GPU family {gpu!r}; choose one of {', '.join([*families, *GPUS, *_CHIPS])}")


def _compile(source: Any, options: Mapping[str, Any]) -> tuple[Model, dict[str, str]]:
    """The model, and its kernels' TIR by name."""
    from .. import api
    from ..lowering.launches import recording

    with recording() as launches:
        model = api.compile(source, **options)
    return model, {launch.name: launch.tir.script() for launch in launches}


def _kernels(calls: Sequence[Launch], compiler: ocloc.Compiler, tir: Mapping[str, str]) -> Iterator[KernelReport]:
    for source, binary in ocloc.binaries((launch.source for launch in calls), compiler).items():
        launches = [launch for launch in calls if launch.source == source]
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
            dpas=counts.loop_dpas,
            others_per_dpas=counts.loop_others / max(counts.loop_dpas, 1),
            registers=binary.registers,
            source=kernel.source,
            assembly=binary.assembly,
            tir=tir.get(kernel.name),
        )


def _estimate(launches: Sequence[Launch], names: Sequence[str | None], chip: str) -> Estimate | str:
    """For the first of the names that is a GPU with this chip, else for the chip's first GPU; or why there is none."""
    named = [GPUS[name] for name in names if name in GPUS]
    gpu = next((gpu for gpu in (*named, *GPUS.values()) if gpu.chip == chip), None)
    try:
        return estimate(launches, gpu) if gpu else f"there is no estimate for {chip}, which is a stand-in"
    except Error as error:
        return str(error)


def report(source: Any, *, target: Any = None, gpu: str | None = None, **options: Any) -> Report:
    """Build each kernel of a `Model`, or of anything that `topi_intel.compile` takes, for an Intel GPU.

    `target`, by default `intel_graphics`, and further options go to `topi_intel.compile`. `gpu` is the family,
    the GPU or the chip whose machine code is counted: by default the target's own, and Xe-LP for a target that runs
    on several.
    """
    compiled = isinstance(source, Model)
    if compiled and (target is not None or options):
        raise Error("the model is already compiled, so only `gpu` can be given")
    name = source.target if compiled else family_of(KEY if target is None else target).target
    family, compiler = _compiler_for(name, gpu)
    model, tir = (source, {}) if compiled else _compile(source, {**options, "target": name})
    note = "" if compiler.device in _CHIPS else " (a stand-in with the same registers: this compiler is too old)"
    launches = example_launches(model.plan)
    estimator = functools.partial(_estimate, launches, (gpu, name), compiler.device)
    return Report(
        name, family, tuple(_kernels(launches, compiler, tir)), compiler.device + note, compiler.name, estimator
    )
