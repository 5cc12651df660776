import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from topi_intel import Error
from topi_intel.cli import main
from topi_intel.support.cache import BINARIES, KERNELS, MODELS, key_of
from topi_intel.support.versions import source_version

pytestmark = pytest.mark.usefixtures("own_cache")
A, B, C = map(key_of, "abc")


def test_what_has_gone_unused_for_longest_is_dropped_from_any_cache(monkeypatch):
    monkeypatch.setenv("TOPI_INTEL_CACHE_MB", "0.0025")
    for age, (store, key) in enumerate([(KERNELS, A), (BINARIES, B)]):
        store.write(key, bytes(1000))
        os.utime(store.folder / key, (age, age))
    assert KERNELS.read(A) == bytes(1000)
    MODELS.write(C, bytes(1000))
    MODELS.write(A, bytes(3000))  # Too large to keep, so it pushes nothing out.
    assert [KERNELS.read(A), BINARIES.read(B), MODELS.read(C), MODELS.read(A)] == [bytes(1000), None] * 2


def test_a_limit_of_zero_turns_the_caches_off(monkeypatch):
    KERNELS.write(A, b"old")
    monkeypatch.setenv("TOPI_INTEL_CACHE_MB", "0")
    KERNELS.write(B, b"new")
    assert KERNELS.read(A) is None and [entry.path.name for entry in KERNELS.entries()] == [A]


@pytest.mark.parametrize("text", ["2GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("TOPI_INTEL_CACHE_MB", text)
    with pytest.raises(Error, match="TOPI_INTEL_CACHE_MB must be a number of megabytes"):
        KERNELS.read(A)


def test_readers_get_whole_entries_among_writers_and_clearing():
    def work(number):
        KERNELS.clear() if number % 7 == 0 else KERNELS.write(A, bytes([number]) * 100_000)
        return KERNELS.read(A)

    with ThreadPoolExecutor(4) as threads:
        found = list(filter(None, threads.map(work, range(100))))
    assert found and all(content == content[:1] * 100_000 for content in found)


def test_the_command_shows_and_clears_only_what_is_ours(own_cache, capsys):
    KERNELS.write(A, bytes(100))
    others = [own_cache / B, KERNELS.folder / "notes.txt"]
    abandoned = KERNELS.folder / f".{B[:40]}.0a.tmp"
    assert main(["cache", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["caches"]["kernels"] == {"entries": 1, "bytes": 132}
    for path in (*others, abandoned):
        path.touch()
    assert main(["cache", "clear"]) == 0
    assert sorted(path for path in own_cache.rglob("*") if path.is_file()) == sorted(others)


def test_a_version_follows_the_source_and_is_withheld_after_an_edit(tmp_path):
    for name, text in {"a": "x = 1", "b": "x = 1", "c": "x = 2"}.items():
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner/table.toml").write_text(text)
    a, b, c = (source_version([tmp_path / name]) for name in "abc")
    assert a == b != c
    (tmp_path / "a/inner/table.toml").write_text("x = 10")
    assert source_version([tmp_path / "a"]) is None
