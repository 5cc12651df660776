"""List the OpenCL devices."""

from __future__ import annotations

import argparse

from ..runtime import find_device, list_devices
from ..support.text import table
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    default, devices = find_device(), list_devices()
    if args.json:
        options.print_json([device.report() | {"default": device == default} for device in devices])
        return
    kinds = {"gpu": "GPU", "cpu": "CPU runtime", "other": "other"}
    rows = [
        [d.index, d.identity, kinds[d.kind], d.family.name, d.platform, d.driver, "default" if d == default else ""]
        for d in devices
    ]
    print(table(["#", "device", "kind", "target", "platform", "driver", ""], rows))
