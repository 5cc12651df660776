import io
import logging
import warnings

import pytest

from topi_intel.cli.progress import reporting


def report(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    with reporting():
        for done in range(1, 101):
            logging.getLogger("topi_intel.part").info("compiling %s", "a\x1b", extra={"progress": (done, 100)})
            if done == 50:
                warnings.warn("two\nlines", stacklevel=1)
    return stream.getvalue()


@pytest.mark.filterwarnings("always")
def test_a_file_gets_few_lines(monkeypatch):
    lines = report(monkeypatch, terminal=False).splitlines()
    assert lines == [r"[1/100] compiling a\x1b", "warning: two lines", r"[100/100] compiling a\x1b"]


@pytest.mark.filterwarnings("always")
def test_a_terminal_gets_one_line_that_is_cleared(monkeypatch):
    text = report(monkeypatch, terminal=True)
    assert "[73/100]" in text
    assert [line.rpartition("\r")[2] for line in text.split("\n")] == ["warning: two lines", ""]
