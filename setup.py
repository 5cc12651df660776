"""Ships the two data folders inside the package. In a checkout they sit beside it: see topi_intel/support/paths.py."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithData(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for name in ("schedules", "tuning_logs"):
            destination = Path(self.build_lib, "topi_intel", name)
            shutil.rmtree(destination, ignore_errors=True)  # An earlier build's files must not be shipped.
            destination.mkdir(parents=True)
            if Path(name).is_dir():
                shutil.copytree(name, destination, dirs_exist_ok=True)


setup(cmdclass={"build_py": BuildWithData})
