import pytest

from topi_intel.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs `topi-intel` in an empty folder; gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run
