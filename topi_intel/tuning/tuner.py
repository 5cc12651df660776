"""`topi_intel.tune`."""

from __future__ import annotations

import contextlib
import logging
import math
import numbers
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis.profile import new_figure, plot_format
from ..choices.history import Log
from ..choices.log import resume_log
from ..compiling import is_onnx, read_once
from ..errors import Error
from ..frontend.exported import with_weights
from ..runtime import Device, find_device
from ..support.files import PathLike, check_writable
from ..target import family_of
from .bench import Bench, LocalBench
from .remote import RemoteBench
from .report import Report
from .session import Session
from .spread import spread
from .subject import Subject
from .tracker import Queue

TRIALS = 64
SECONDS_EACH, LEAST_SECONDS, MOST_SECONDS = 12.0, 150.0, 540.0
"""The time limit, where neither trials nor a limit is asked for: for each workload, and for the whole run."""


def _check_number(name: str, value: Any, kind: type, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= float(value) < math.inf:  # type: ignore[arg-type]
        what = "a whole number" if kind is numbers.Integral else "a number of seconds"
        raise Error(f"{name} must be {what}, at least {least:g}, not {value!r}")


def tune(
    source: Any,
    log: PathLike,
    *,
    trials: int | None = None,
    time_limit: float | None = None,
    target: Any = None,
    device: Device | int | str | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dimensions: Mapping[str, int] | None = None,
    precision: str = "float32",
    seed: int = 0,
    timeout: float = 10.0,
    plot: PathLike | None = None,
    tracker: str | None = None,
    key: str | None = None,
    params: Any = None,
    function: str | None = None,
) -> Report:
    """Search for the fastest configs of a network or a workload, and add what is measured to `log`.

    With None for a source it tunes a built-in spread of layers, from which the log predicts any model's configs.
    `trials` counts for each workload, the log's earlier records included; the default is 64. `time_limit` is in
    seconds, for the whole call; if neither is given, it is 12 for each workload, within 150 to 540.
    A trial that runs past `timeout` seconds has hung.
    With `tracker` (HOST:PORT) and `key`, the devices of `topi-intel serve` do the measuring.
    `dimensions`, `params` and `function` are as for `compile`.
    """
    start = time.monotonic()
    limited = trials is None
    trials = TRIALS if trials is None else trials
    _check_number("trials", trials, numbers.Integral, 1)
    _check_number("seed", seed, numbers.Integral, 0)
    _check_number("timeout", timeout, numbers.Real, 0.1)
    if time_limit is not None:
        _check_number("time_limit", time_limit, numbers.Real, 0.1)
    if (tracker is None) != (key is None):
        raise Error("a tracker and a key go together: give both to tune on other machines, or neither")
    if tracker is not None and device is not None:
        raise Error("with a tracker, each worker chooses its device; give --device to `topi-intel serve` instead")
    if plot is not None:  # Whatever can go wrong with the plot should do so before the long part.
        plot_format(plot)
        check_writable(plot)
        new_figure()
    target = None if target is None else family_of(target).target
    where = find_device(device).index if tracker is None or key is None else Queue.parse(tracker, key)

    def deadline_for(workloads: int) -> float:
        default = min(max(SECONDS_EACH * workloads, LEAST_SECONDS), MOST_SECONDS) if limited else math.inf
        return start + (time_limit or default)

    if source is None and not (input_shapes is dimensions is params is function is None):
        raise Error("the built-in layers have their own shapes and weights; give a model, or leave those options out")
    if is_onnx(source) and function is None:
        subject = Subject(read_once(source), input_shapes, precision, dimensions, params)
    else:
        source = with_weights(spread() if source is None else source, params, function)
        subject = Subject(source, input_shapes, precision, dimensions)
    known = Log(resume_log(log))
    bench: Bench = RemoteBench(where, target) if isinstance(where, Queue) else LocalBench(where, target)
    with contextlib.closing(bench):
        session = Session(subject, bench, log, known, deadline_for)
        session.search(int(trials), int(seed), float(timeout))
        session.decide()
    report = session.report(trials, time.monotonic() - start)
    if report.trials_left and not report.new_trials:
        logging.getLogger("topi_intel").warning("The time limit left no time for a trial; give a longer one")
    if plot is not None:
        report.plot(plot)
    return report
