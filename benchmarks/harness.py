"""Times engines against each other: each in its own process, in alternating rounds.

Separate processes keep libraries from sharing a thread pool (OpenVINO's TBB even hides Intel's OpenCL runtime).
Alternating rounds spread a machine's changes of speed evenly over the engines.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

_WARM_UP = 3
_MIN_CALLS = 3

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Engine:
    """Something ready to be timed."""

    run: Callable[[], Sequence[np.ndarray]]
    description: str


@dataclass
class Result:
    """What one engine did."""

    description: str
    ready_seconds: float
    """From a new process with an empty binary cache to the first result, imports included."""
    peak_bytes: int
    outputs: Sequence[np.ndarray] = field(repr=False)
    rounds: list[float] = field(default_factory=list)
    """The median seconds of a call, in each round."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def error(self, reference: Result) -> float:
        """The largest difference from the reference's outputs, over the largest of each; infinite for a NaN."""
        worst = 0.0
        for got, want in zip(self.outputs, reference.outputs, strict=True):
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            if got.shape != want.shape or not (np.isfinite(got).all() and np.isfinite(want).all()):
                return float("inf")
            worst = max(worst, np.abs(got - want).max(initial=0) / (np.abs(want).max(initial=0) or 1))
        return float(worst)

    def report(self) -> dict[str, Any]:
        return {
            "description": self.description,
            "median_ms": self.seconds * 1e3,
            "rounds_ms": [seconds * 1e3 for seconds in self.rounds],
            "ready_s": self.ready_seconds,
            "peak_mb": self.peak_bytes / 1e6,
        }


def _peak_bytes() -> int:
    # getrusage would count the parent's memory at the time of the fork.
    with contextlib.suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last task, which would slow the next engine."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
    raise RuntimeError("this engine keeps a core busy while it has nothing to do")


def _time_round(engine: Engine, seconds: float) -> float:
    end = time.perf_counter() + seconds
    for _ in range(_WARM_UP):
        engine.run()
        if time.perf_counter() > end:
            break
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _MIN_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        engine.run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _serve(pipe: Any, make: Callable[[], Engine], cache: str) -> None:
    os.environ["TOPI_INTEL_CACHE"] = cache
    os.dup2(2, 1)  # Standard output is the report's.
    try:
        start = time.perf_counter()
        engine = make()
        outputs = engine.run()
        ready = time.perf_counter() - start
        outputs = [np.array(output) for output in outputs]
        answer: Any = Result(engine.description, ready, _peak_bytes(), outputs)
        while True:
            _wait_until_idle()
            pipe.send(answer)
            answer = _time_round(engine, pipe.recv())
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        from topi_intel import Error

        pipe.send(str(error) if isinstance(error, Error | ImportError) else traceback.format_exc())


def _receive(name: str, pipe: Any, optional: bool = False) -> Any:
    try:
        answer = pipe.recv()
    except EOFError:
        answer = "its process ended"
    if not isinstance(answer, str):
        return answer
    if not optional:
        sys.exit(f"{name} failed: {answer}")
    print(f"{name} failed, and is left out: {answer}", file=sys.stderr)
    return None


def race(
    makers: Mapping[str, Callable[[], Engine]], args: argparse.Namespace, optional: Container[str] = ()
) -> dict[str, Result]:
    """Make each engine in a process of its own, one after another, and then time them in turn.

    An `optional` one that cannot run the model is left out.
    """
    spawn = multiprocessing.get_context("spawn")
    pipes, results = {}, {}
    with contextlib.ExitStack() as stack:
        for name, make in makers.items():
            print(f"preparing {name}", file=sys.stderr)
            pipes[name], theirs = spawn.Pipe()
            process = spawn.Process(
                target=_serve, args=(theirs, make, stack.enter_context(tempfile.TemporaryDirectory()))
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.terminate)
            theirs.close()
            if result := _receive(name, pipes[name], name in optional):
                results[name] = result
        if not (names := list(results)):
            sys.exit("no engine could run this model")
        for turn in range(args.rounds):
            for name in reversed(names) if turn % 2 else names:
                pipes[name].send(args.seconds)
                results[name].rounds.append(_receive(name, pipes[name]))
    return results


def cores() -> int:
    """Physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def hardware() -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return f"{processor}, {cores()} cores, {platform.system()}"


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark has."""
    from topi_intel.cli.options import positive

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", help="an index from `topi-intel devices`, or part of a name")
    parser.add_argument(
        "--rounds", type=positive, default=11, help="turns that each engine gets (default: %(default)s)"
    )
    parser.add_argument("--seconds", type=float, default=0.3, help="length of a turn (default: 0.3)")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="of the largest output (default: 1e-4)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _errors(report: Mapping[str, Any]) -> list[float]:
    nested = [error for part in report.values() if isinstance(part, Mapping) for error in _errors(part)]
    return [report.get("error", 0.0), *nested]


def finish(args: argparse.Namespace, cases: Sequence[Mapping[str, Any]], text: str) -> None:
    """Print the report, and fail if an `error` anywhere in it says that an engine's outputs were wrong."""
    errors = [error for case in cases for error in _errors(case)]
    if args.json:
        print(json.dumps({"hardware": hardware(), "rounds": args.rounds, "cases": cases}, indent=2))
    else:
        print(f"{text}\n\nhost: {hardware()}; medians of {args.rounds} alternating rounds")
    if max(errors, default=0) > args.tolerance:
        sys.exit(f"the outputs disagree by {max(errors):.1e} of the largest, so these times mean nothing")
