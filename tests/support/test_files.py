import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from topi_intel import Error
from topi_intel.support.files import atomic_open, atomic_write


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    atomic_write(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), atomic_open(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_links_and_permissions_are_kept(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    atomic_write(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        atomic_write(pipe, b"new")
    assert (received.result(), pipe.is_fifo()) == (b"new", True)


@pytest.mark.parametrize("name, message", [(".", "is a folder"), ("absent/file", "folder does not exist")])
def test_paths_that_cannot_be_written(tmp_path, name, message):
    with pytest.raises(Error, match=message):
        atomic_write(tmp_path / name, b"")
