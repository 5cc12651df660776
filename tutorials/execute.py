"""Execute the notebooks and save them with their outputs: python tutorials/execute.py [NOTEBOOK ...]

Each runs in an empty folder with a cold kernel cache. One that fails, warns or prints a local path is not saved.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

from topi_intel.support.files import atomic_write

FOLDER = Path(__file__).resolve().parent


def execute(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
        environment = {**os.environ, **quiet, "TOPI_INTEL_CACHE": os.path.join(folder, "cache")}
        # A socket in the folder, where the system has them, so that the kernel opens no port.
        sockets = {"transport": "ipc", "ip": os.path.join(folder, "kernel")} if os.name == "posix" else {}
        config = Config({"KernelManager": sockets})
        client = NotebookClient(notebook, config=config, timeout=1200, record_timing=False, coalesce_streams=True)
        client.store_widget_state = False
        client.execute(cwd=folder, env=environment)
    local = [folder, sys.prefix + os.sep, str(FOLDER.parent) + os.sep, str(Path.home()) + os.sep]
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        if output.get("name") == "stderr" or any(name in text for name in local):
            raise SystemExit(f"{path.name} warned or printed a local path:\n{text}")
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    for path in parser.parse_args().notebooks:
        start = time.monotonic()
        atomic_write(path, nbformat.writes(execute(path)) + "\n")
        print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
