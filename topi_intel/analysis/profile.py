"""A model's latency, and each kernel's time against the device's ceilings."""

from __future__ import annotations

import dataclasses
import io
import os
import platform
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..errors import Error
from ..runtime import Device, Kernel, Model
from ..runtime.ports import Inputs, sample_inputs
from ..support.files import PathLike, atomic_write
from ..support.text import printable, table
from .roofline import Roofline, measure_roofline

REPORT_VERSION = 1
_WARM_UP = 3
_NAME_WIDTH = 48


@dataclass(frozen=True)
class KernelTime:
    """One launch and its median time on the device."""

    kernel: Kernel
    seconds: float

    @property
    def gflops(self) -> float:
        return self.kernel.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def bytes(self) -> int:
        """The size of its arguments: the traffic of a kernel that touches each byte once."""
        return sum(view.size for view in set(self.kernel.args))


@dataclass(frozen=True, repr=False)
class Profile:
    """Measurements of one model on one device. Print it for a table."""

    device: Device
    target: str
    latencies: tuple[float, ...]
    """Seconds that each timed call took, from host array to host array."""
    kernels: tuple[KernelTime, ...]
    roofline: Roofline

    @property
    def latency(self) -> float:
        """The median, in seconds."""
        return float(np.median(self.latencies))

    def share_of_peak(self, entry: KernelTime) -> float:
        """Can pass 1: flops are those of the direct algorithm, and Winograd's does fewer."""
        return entry.gflops / self.roofline.peak_of(entry.kernel)

    def __repr__(self) -> str:
        def row(index: int, entry: KernelTime) -> list[object]:
            name = entry.kernel.name
            name = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
            speed = [f"{entry.gflops:.1f}", f"{self.share_of_peak(entry):.0%}"] if entry.kernel.flops else ["-", "-"]
            return [index, name, f"{entry.seconds * 1e3:.3f}", *speed, entry.kernel.origin]

        rows = [row(index, entry) for index, entry in enumerate(self.kernels)]
        lines = [table(["#", "kernel", "ms", "GFLOP/s", "of peak", "schedule"], rows, "><>>>"), ""]
        if any(self.share_of_peak(entry) > 1 for entry in self.kernels):
            lines += ["GFLOP/s counts the direct algorithm, so a Winograd layer can pass 100% of the peak.", ""]
        roofline, busy = self.roofline, sum(entry.seconds for entry in self.kernels)
        lines += [
            printable(f"device   {self.device.label}; driver {self.device.driver}"),
            f"ceiling  {roofline.peak_gflops:.0f} GFLOP/s in float32 and {roofline.bandwidth_gbs:.0f} GB/s, measured",
            *(
                f"engines  {peak:.0f} {unit}, measured; a kernel with dpas is held against this"
                for unit, peak in _engine_peaks(roofline).items()
            ),
            printable(f"target   {self.target}"),
            f"kernels  {busy * 1e3:.2f} ms in {len(self.kernels)} launches",
            f"latency  {self.latency * 1e3:.2f} ms, host array to host array "
            f"(median of {len(self.latencies)}; fastest {min(self.latencies) * 1e3:.2f} ms)",
        ]
        return "\n".join(lines)

    def report(self) -> dict[str, Any]:
        """All of it as plain values, for JSON."""
        return {
            "version": REPORT_VERSION,
            "topi_intel": __version__,
            "system": platform.platform(),
            "device": self.device.report(),
            "target": self.target,
            **dataclasses.asdict(self.roofline),
            "runs": len(self.latencies),
            "latency_ms": self.latency * 1e3,
            "fastest_ms": min(self.latencies) * 1e3,
            "kernels": [
                {
                    "name": entry.kernel.name,
                    "origin": entry.kernel.origin,
                    "time_ms": entry.seconds * 1e3,
                    "flops": int(entry.kernel.flops),
                    "bytes": int(entry.bytes),
                    "gflops": entry.gflops,
                    "share_of_peak": self.share_of_peak(entry),
                    "workload": entry.kernel.workload and dict(entry.kernel.workload),
                    "config": entry.kernel.config and dict(entry.kernel.config),
                }
                for entry in self.kernels
            ],
        }


def _engine_peaks(roofline: Roofline) -> dict[str, float]:
    peaks = {"GFLOP/s in float16": roofline.engine_float16_gflops, "GOP/s in int8": roofline.engine_int8_gops}
    return {unit: peak for unit, peak in peaks.items() if peak}


def profile_model(model: Model, inputs: Inputs | None = None, *, repeats: int = 30) -> Profile:
    """Time whole calls, and then the kernels in their order, so that each meets the caches as a real run leaves them.

    Inputs are seeded values unless given. State starts again before each call.
    """
    if repeats < 1:
        raise Error(f"repeats must be at least 1, not {repeats}")
    inputs = sample_inputs(model.inputs) if inputs is None else inputs
    latencies = []
    for _ in range(_WARM_UP + repeats):
        model.reset()
        start = time.perf_counter()
        model.run(inputs)
        latencies.append(time.perf_counter() - start)
    seconds = np.median(model.prepare().times(repeats), axis=0).tolist()
    timed = zip(model.prepare().kernels, seconds, strict=True)
    kernels = tuple(KernelTime(kernel, own) for kernel, own in timed if all(kernel.global_size))
    return Profile(model.device, model.target, tuple(latencies[_WARM_UP:]), kernels, measure_roofline(model.device))


def new_figure() -> Any:
    """An empty matplotlib figure that needs no display."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error("plotting needs matplotlib: `pip install matplotlib`") from error
    return Figure(figsize=(8, 5), layout="constrained")


def plot_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg", ".pdf"):
        raise Error(f"cannot tell the format of the plot {os.fspath(path)!r}; end its name in .png, .svg or .pdf")
    return suffix[1:]


def plot_roofline(profile: Profile, path: PathLike | None = None, *, axes: Any = None) -> Any:
    """Draw each kernel under the device's ceilings, on `axes` or a new figure. Returns the matplotlib figure."""
    axes = new_figure().subplots() if axes is None else axes
    roofline = profile.roofline
    entries = [entry for entry in profile.kernels if entry.gflops and entry.bytes]
    longest = max((entry.seconds for entry in entries), default=1.0)

    groups: dict[str, list[tuple[float, float, float]]] = {}
    for entry in entries:
        point = (entry.kernel.flops / entry.bytes, entry.gflops, 12 + 160 * entry.seconds / longest)
        groups.setdefault(str((entry.kernel.config or {}).get("template", entry.kernel.origin)), []).append(point)
    for label, points in groups.items():
        x, y, area = zip(*points, strict=True)
        axes.scatter(x, y, area, label=_plot_text(label), alpha=0.65, linewidths=0)

    ridge = roofline.peak_gflops / roofline.bandwidth_gbs
    intensities = [ridge, *(point[0] for points in groups.values() for point in points)]
    corners = [min(intensities) / 2, ridge, max(intensities) * 2]
    label = f"measured: {roofline.peak_gflops:.0f} GFLOP/s, {roofline.bandwidth_gbs:.0f} GB/s"
    axes.loglog(corners, [roofline.ceiling(x) for x in corners], color="black", linewidth=1, label=label)
    for (unit, peak), style in zip(_engine_peaks(roofline).items(), ("--", ":"), strict=False):
        bends = [ridge, peak / roofline.bandwidth_gbs, max(corners[-1], 2 * peak / roofline.bandwidth_gbs)]
        heights = [min(peak, x * roofline.bandwidth_gbs) for x in bends]
        axes.loglog(bends, heights, style, color="black", linewidth=1, label=f"matrix engines: {peak:.0f} {unit}")
    axes.set_title(_plot_text(profile.device.label), fontsize="medium")
    axes.set_xlabel("operations per byte of arguments")
    axes.set_ylabel("GFLOP/s of the direct algorithm")
    axes.grid(alpha=0.2, which="both")
    axes.legend(loc="lower right", title="a dot is a kernel; its area shows its time")
    if path is not None:
        picture = io.BytesIO()
        axes.figure.savefig(picture, format=plot_format(path), dpi=120)
        atomic_write(path, picture.getvalue())
    return axes.figure


def _plot_text(text: str) -> str:
    """matplotlib reads what lies between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")
