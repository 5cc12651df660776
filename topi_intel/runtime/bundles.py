"""Several kernels in one program.

Intel's CPU runtime spends a third of a small kernel's compile on the program around it, and holds most of a megabyte
for each program that it has loaded. No GPU's driver has been tried on a bundle, so none gets one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from .devices import Device

Bundle = tuple[str, ...]
"""The sources of one program."""
_GENERATED = "// Function: "
_FUNCTION = re.compile(r"^static inline [\w ]+ (\w+)\(", re.MULTILINE)
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)


def bundle_size(device: Device) -> int:
    """The most sources in one of a device's programs."""
    return 8 if device.intel and device.kind == "cpu" else 1


def bundled(sources: Sequence[str], device: Device, parts: int = 1) -> list[Bundle]:
    """The sources in as few bundles as suit the device, but in `parts` if there are so many sources."""
    able = [source for source in sources if source.startswith(_GENERATED)]
    count = min(max(-(-len(able) // bundle_size(device)), parts), len(able))
    return [*(tuple(able[start::count]) for start in range(count)), *((s,) for s in sources if s not in able)]


def joined(bundle: Bundle) -> str:
    """One source, in which no kernel sees another's macros or functions."""
    if len(bundle) == 1:
        return bundle[0]
    lines = []
    for index, source in enumerate(bundle):
        functions = list(dict.fromkeys(_FUNCTION.findall(source)))
        lines += [*(f"#define {name} {name}_of_{index}" for name in functions), source]
        lines += [f"#undef {name}" for name in (*functions, *_MACRO.findall(source))]
    return "\n".join(lines)
