import codecs
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from topi_intel import Error
from topi_intel.choices.log import append, parse, read_log, resume_log
from topi_intel.choices.records import Record, decode, encode
from topi_intel.errors import TuningLogWarning
from topi_intel.kernels import lookup
from topi_intel.workloads import Conv2d

FIXTURE = Path(__file__).parent / "fixtures" / "version1.jsonl"
CLEAN = FIXTURE.read_bytes()
LINES = CLEAN.splitlines(keepends=True)
RECORDS = parse(CLEAN).records
AUTOTVM = b'{"input": ["opencl", "conv2d_NCHWc.intel_graphics", [], {}], "config": {}, "result": [[0.1], 0, 1, 2]}'


def changed(**fields):
    return json.dumps(json.loads(LINES[0]) | fields).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.mark.filterwarnings("error")
def test_a_version_1_log_opens_whole():
    records = read_log(FIXTURE)
    assert len(records) == len(LINES) == 14
    assert len({record.config.template for record in records}) == 12
    conv = Conv2d((1, 32, 8, 8), (32, 32, 3, 3), padding=1)
    config = lookup.config_from_json({"template": "conv2d_pixels", "blocks": 1, "pixels": 8})
    place = "Fixture device (made-up times)", "intel/xe-lp"
    assert records[-1] == Record(*place, conv, config, 0.002, date=1800000060, final=True, baseline=0.004, trials=4)
    assert (records[-2].seconds, records[-2].failure, records[-2].detail) == (None, "crash", "killed by SIGSEGV")
    assert [decode(encode(record)) for record in records] == records


SAVED_AS = {
    "bom": codecs.BOM_UTF8 + CLEAN,
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b"\n\n"),
    "no last line end": CLEAN.rstrip(),
    "cat of files with a bom": b"".join(codecs.BOM_UTF8 + line for line in LINES),
    "cat of files with no last line end": CLEAN.replace(b"\n", b""),
    "utf-16": CLEAN.decode().encode("utf-16"),
    "zeros from a loss of power": LINES[0] + bytes(100) + b"".join(LINES[1:]),
    "sorted keys": "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in LINES).encode(),
    "a later release's field": CLEAN.replace(b',"date"', b',"driver":[1,2],"date"'),
    "defaults left out": CLEAN.replace(b',"groups":1,', b",").replace(b',"split":1', b""),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED_AS)
def test_other_ways_to_save_it_read_alike(path, form):
    path.write_bytes(SAVED_AS[form])
    assert read_log(path) == RECORDS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[0][:90], "cut off"),
        (AUTOTVM, "AutoTVM"),
        (b'{"i": [["abc", "opencl"], []], "r": [[0.1], 0, 1, 2], "v": "v0.6"}', "auto-scheduler"),
        (b'[0, [[[], []], [0.001], {"kind": "opencl"}, []]]', "MetaSchedule"),
        (b'["8273645", "c2VyaWFsaXNlZA=="]', "MetaSchedule"),
        (b"\xff\xfe\x80", "not UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b"42", "not a topi-intel record"),
        (changed(topi_intel_log=2), "version 2.*upgrade"),
        (changed(seconds=-1), "seconds"),
        (changed(seconds="fast"), "seconds"),
        (changed(seconds=float("nan")), "not a valid record"),
        (changed(seconds=None), "either seconds"),
        (changed(failure="crash"), "either seconds"),
        (changed(device=None), "device"),
        (changed(workload=[1]), "not a valid record"),
        (changed(workload={"operator": "conv9d"}), "unknown operator"),
        (changed(workload={"operator": "dense", "data": [1, 2], "weight": [3, 4]}), "differ in length"),
        (changed(config={"template": "conv2d_rows", "pixels": 0}), "at least 1"),
        (changed(config={"template": "conv2d_rows", "pixels": "2 + 2"}), "of type int"),
        (changed(config={"template": "conv2d_rows", "warp": 1}), "no knob"),
        (changed(config={"template": "\x1b[2J"}), r"unknown template '\\x1b"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_skipped_with_its_number_and_cause(path, line, cause):
    path.write_bytes(LINES[0] + b"\r\n" + line + b"\n" + LINES[1])
    with pytest.warns(TuningLogWarning, match=f"line 3 is skipped: .*{cause}") as caught:
        assert read_log(path) == RECORDS[:2]
    assert len(caught) == 1


def test_a_whole_foreign_log_gives_few_warnings(path):
    path.write_bytes((AUTOTVM + b"\n") * 500)
    with pytest.warns(TuningLogWarning) as caught:
        assert read_log(path) == []
    assert len(caught) == 11
    assert "490 more lines are skipped, from line 11 to line 500" in str(caught[-1].message)


def test_a_line_torn_anywhere_costs_only_itself():
    for cut in range(1, len(LINES[1]) - 1):
        contents = parse(LINES[0] + LINES[1][:cut] + LINES[2])
        assert contents.records == [RECORDS[0], RECORDS[2]]
        assert [number for number, _ in contents.skipped] == [2]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from(LINES), st.data(), VALUES)
def test_any_value_in_any_field_is_a_record_or_a_skipped_line(line, data, value):
    record = json.loads(line)
    part = data.draw(st.sampled_from([0, "workload", "config"]))
    holder = record[part] if part else record
    holder[data.draw(st.sampled_from(list(holder)))] = value
    contents = parse(json.dumps(record).encode())
    assert len(contents.records) + len(contents.skipped) == 1


def test_appending_after_a_torn_line_starts_a_new_one(path):
    path.write_bytes(LINES[0][:50])
    with pytest.warns(TuningLogWarning, match="line 1"):
        assert resume_log(path) == []
    append(path, RECORDS[:1])
    assert path.read_bytes() == LINES[0][:50] + b"\n" + encode(RECORDS[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\x08\x07\x12\x04onnx\n{", "not a tuning log"), (b'{"a": 1}', "not a tuning"), (SAVED_AS["utf-16"], "UTF-16")],
    ids=["binary", "json", "utf-16"],
)
def test_a_file_that_records_would_damage_is_left_alone(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(Error, match=cause):
        resume_log(path)
    assert path.read_bytes() == content


def test_bad_paths(tmp_path):
    for path in (tmp_path / "missing.jsonl", tmp_path, 3):
        with pytest.raises(Error, match="tuning log"):
            read_log(path)
    for path in (tmp_path / "no" / "folder.jsonl", tmp_path, 3):
        with pytest.raises(Error, match="tuning log"):
            resume_log(path)


def test_a_full_disk_keeps_the_earlier_records(path):
    resource = pytest.importorskip("resource")
    append(path, RECORDS[:2])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 40, limits[1]))
    try:
        with pytest.raises(Error, match="cannot write the tuning log.*are safe"):
            append(path, RECORDS[2:3])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    append(path, RECORDS[3:4])
    with pytest.warns(TuningLogWarning, match="line 3 is skipped"):
        assert read_log(path) == [*RECORDS[:2], RECORDS[3]]


def test_two_writers_lose_nothing(path):
    """Each append opens the file anew and takes no lock, so threads race just as processes do."""
    with ThreadPoolExecutor(2) as writers:
        list(writers.map(lambda record: [append(path, [record]) for _ in range(2000)], RECORDS[:2]))
    with warnings.catch_warnings(action="error"):
        records = read_log(path)
    assert [records.count(record) for record in RECORDS[:2]] == [2000, 2000]
