"""`topi-intel log`, and one workload as the source of other commands."""

import json
from pathlib import Path

import numpy as np
import pytest

from topi_intel.choices import Chooser, Tuned
from topi_intel.choices.log import append, read_log
from topi_intel.choices.records import Record, encode
from topi_intel.kernels import lookup
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.tuning import merge_logs, prune_log, show_log
from topi_intel.workloads import Conv2d, Dense

DENSE, CONV = Dense((8, 64), (64, 64)), Conv2d((1, 64, 14, 14), (64, 64, 3, 3), padding=1)
FIRST, SECOND, THIRD = lookup.space(DENSE, FAMILIES["intel/xe-lp"])[:3]
PLACE = "Iris", "intel/xe-lp"
FINISHED = [
    Record(*PLACE, DENSE, FIRST, 4e-3, date=1),
    Record(*PLACE, DENSE, SECOND, 1e-3, date=2),
    Record(*PLACE, DENSE, THIRD, None, "crash", date=3),
    Record(*PLACE, DENSE, SECOND, 2e-3, date=4, final=True, baseline=3e-3, trials=3),
]
UNREADABLE = [
    b'{"topi_intel_log":99,"new":1}',
    b'{"topi_intel_log":1,"devi',
    b'{"input": [], "result": []}',
    b"\xff\xfe",
]
pytestmark = pytest.mark.filterwarnings("ignore::topi_intel.errors.TuningLogWarning")


def test_show(command):
    append("a.jsonl", FINISHED)
    append("b.jsonl", [Record("Arc\x1b", "intel/xe2", DENSE, FIRST, 5e-3), *FINISHED])
    status, out, _ = command("log", "show", "a.jsonl", "b.jsonl", "--json", "--plot", "curves.png")
    arc, iris = ((each["device"], *each["workloads"]) for each in json.loads(out)["devices"])
    known = {"workload": DENSE.to_json(), "config": SECOND.to_json(), "trials": 3, "failures": {"crash": 1}}
    assert (status, iris) == (0, ("Iris", known | {"ms": 2.0, "gain": 1.5}))
    assert (arc[1]["ms"], arc[1]["gain"]) == (5.0, None)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    out = command("log", "show", "b.jsonl")[1]
    assert "1 crash" in out and "1.50x" in out and "no finals" in out and "\x1b" not in out


def test_json_holds_no_infinity(command):
    append("a.jsonl", [Record("Iris", "intel/xe-lp", DENSE, FIRST, 1e308, final=True, baseline=1, trials=1)])
    (device,) = json.loads(command("log", "show", "a.jsonl", "--json")[1], parse_constant=pytest.fail)["devices"]
    assert device["workloads"][0]["ms"] is None


def test_merge_drops_repeats_however_they_are_saved(command):
    append("a.jsonl", FINISHED[:3])
    spaced = [json.dumps(json.loads(encode(record))) for record in FINISHED[1:]]
    Path("b.jsonl").write_text("\r\n".join(spaced), "utf-16")
    for _ in range(2):
        assert "4 records kept, 2 dropped" in command("log", "merge", "a.jsonl", "b.jsonl", "-o", "both.jsonl")[1]
        assert read_log("both.jsonl") == FINISHED


@pytest.mark.parametrize("action", ["merge", "prune"])
def test_what_cannot_be_read_is_kept(command, action):
    later = encode(FINISHED[3]).replace(b'"date"', b'"later":1,"date"')
    Path("a.jsonl").write_bytes(b"".join(map(encode, FINISHED)) + later + b"\n".join(UNREADABLE))
    status, out, _ = command("log", action, "a.jsonl", "-o", "a.jsonl")
    assert status == 0 and "4 that cannot be read" in out
    assert Path("a.jsonl").read_bytes().splitlines()[-5:] == [later.strip(), *UNREADABLE]


@pytest.mark.parametrize("content", [b"\x08\x07a model", encode(Record(*PLACE, DENSE, FIRST, 9.0))])
@pytest.mark.parametrize("action", ["merge", "prune"])
def test_no_other_file_is_overwritten(command, action, content):
    append("a.jsonl", FINISHED)
    Path("out").write_bytes(content)
    status, _, error = command("log", action, "a.jsonl", "-o", "out")
    assert (status, Path("out").read_bytes()) == (1, content) and "'out'" in error


def test_a_missing_or_foreign_input_is_named(command):
    Path("notes.txt").write_text("hello")
    assert "cannot read the tuning log 'none'" in command("log", "show", "none")[2]
    assert "not a tuning log" in command("log", "merge", "notes.txt", "-o", "out")[2]
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_pruning_changes_no_choice(tmp_path, seed):
    rng, records = np.random.default_rng(seed), []
    places = [("A", "intel/xe2"), ("B", "intel/xe2"), ("C", "intel/xe-lp")]
    for place in places:
        space = lookup.space(CONV, FAMILIES[place[1]])
        for date, index in enumerate(rng.integers(len(space), size=rng.integers(20, 40))):
            failure = rng.choice([None] * 8 + ["wrong", "crash"])
            records.append(Record(*place, CONV, space[index], None if failure else rng.random(), failure, date=date))
        if rng.random() < 0.5:  # Else the run was cut short.
            records.append(Record(*place, CONV, space[index], 0.5, date=99, final=True, trials=date))
    whole, pruned = tmp_path / "whole", tmp_path / "pruned"
    append(whole, records)
    assert prune_log(whole, pruned).records < len(records) / 2

    def choices(log):
        return [
            Chooser(family, Tuned(family, device, log)).choose(CONV, constant)
            for family in (*FAMILIES.values(), cpu_family(8))
            for device in ("A", "B", "other")
            for constant in (True, False)
        ]

    assert choices(pruned) == choices(whole)
    best = [
        [each.config for standings in show_log(log).places.values() for each in standings] for log in (whole, pruned)
    ]
    assert best[0] == best[1]
    assert merge_logs([pruned, whole], pruned).records == len(records)


def test_run_and_bench_take_one_workload(command, intel_device):
    source = json.dumps(DENSE.to_json())
    np.savez("x.npz", data=np.ones((8, 64), np.float32), weight=np.ones((64, 64), np.float32))
    status, out, error = command("run", source, "--input", "x.npz", "-o", "y.npy", "--check")
    assert status == 0 and "check passed" in out, error
    assert (np.load("y.npy") == 64).all()
    kernels = json.loads(command("bench", source, "--repeats", 2, "--json")[1])["kernels"]
    assert DENSE.flops in [kernel["flops"] for kernel in kernels]
    assert "not valid JSON" in command("inspect", source[:-1])[2]
    assert "conv2d, conv2d_transpose" in command("run", '{"operator": "conv"}')[2]
