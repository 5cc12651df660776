"""Where the package's data folders are."""

from pathlib import Path


def data_folder(name: str) -> Path:
    """`schedules` or `tuning_logs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / name
    return installed if installed.is_dir() else package.parent / name
