"""Which family an Intel GPU belongs to, from what its driver reports."""

from __future__ import annotations

import re
from collections.abc import Collection

from ..target import BLOCK_2D, MATRIX_ENGINES

_GEN9, _XE_LP, _XE_LPG = "intel/gen9", "intel/xe-lp", "intel/xe-lpg"
_XE_HPG, _XE2, _XE3 = "intel/xe-hpg", "intel/xe2", "intel/xe3"

# Gen11 has Gen9's registers and instructions. Xe-LPG has those of Xe-HPG, and only the matrix engines tell them apart.
# Each row: architecture, its releases, family.
_BY_IP_VERSION = (
    (9, range(256), _GEN9),
    (11, range(256), _GEN9),
    (12, range(11), _XE_LP),
    (12, range(55, 58), _XE_HPG),
    (12, range(70, 75), _XE_HPG),
    (20, range(256), _XE2),
    (30, range(256), _XE3),
)

# The high byte of the PCI device id names the product line.
_BY_DEVICE_ID = {
    _GEN9: (0x19, 0x31, 0x3E, 0x45, 0x4E, 0x59, 0x5A, 0x87, 0x8A, 0x9B),
    _XE_LP: (0x46, 0x49, 0x4C, 0x9A, 0xA7),
    _XE_HPG: (0x4F, 0x56, 0x7D, 0xB6),
    _XE2: (0x64, 0xE2),
    _XE3: (0xB0, 0xFD),
}

_BY_NAME = (
    (r"\barc (pro |graphics )?b3[79]0\b", _XE3),
    (r"\barc (pro )?b(\d\d|[57]\d0)\b|\barc (graphics )?1[34]0v\b", _XE2),
    (r"\barc (pro )?a\d|\barc (graphics )?1[34]0t\b|\bflex 1[47]0\b", _XE_HPG),
    (r"\biris xe\b|\buhd graphics p?7\d\d\b|\bgen12", _XE_LP),
    (r"\b(u?hd|iris( plus| pro)?) graphics p?[56]\d\d\b|\bgen(9|11)\b", _GEN9),
)


def _by_generation(ip_version: int | None, device_id: int | None, name: str) -> str | None:
    """The family by the first of these facts that settles it; None for a GPU that is none of ours."""
    # Early drivers packed the version in another way, which leaves these bits zero.
    if ip_version and ip_version >> 22:
        architecture, release = ip_version >> 22, (ip_version >> 14) & 0xFF
        return next((f for a, releases, f in _BY_IP_VERSION if a == architecture and release in releases), None)
    words = re.sub(r"\((r|tm)\)", "", name.lower())
    if not device_id and (printed := re.search(r"\[0x([0-9a-f]{4})\]", words)):
        device_id = int(printed[1], 16)
    for family, lines in _BY_DEVICE_ID.items():
        if device_id and device_id >> 8 in lines:
            return family
    return next((family for pattern, family in _BY_NAME if re.search(pattern, words)), None)


def gpu_family_name(
    ip_version: int | None, device_id: int | None, name: str, features: Collection[str], lanes: int
) -> str | None:
    """The family, or None for a GPU that is none of ours. `lanes` is its smallest sub-group size."""
    if (ip_version or 0) >> 22 > _BY_IP_VERSION[-1][0]:
        return None
    family = _by_generation(ip_version, device_id, name)
    if MATRIX_ENGINES not in features:
        return _XE_LPG if family == _XE_HPG else family
    if lanes == 8:
        return _XE_HPG
    return family if family in (_XE2, _XE3) else _XE2 if BLOCK_2D in features else None


def is_dg2(ip_version: int | None, device_id: int | None, name: str) -> bool:
    """Arc A and Flex. Meteor Lake and Arrow Lake share their family, but not their errata."""
    if ip_version and ip_version >> 22:
        integrated = (ip_version >> 14) & 0xFF >= 70
    else:
        integrated = (device_id or 0) >> 8 in (0x7D, 0xB6) or bool(re.search(r"1[34]0T\b|\[0x(7d|b6)", name))
    return not integrated and _by_generation(ip_version, device_id, name) == _XE_HPG


def lacks_dpas_workaround(driver: str) -> bool:
    """Whether a driver's compiler predates IGC 1.0.14062, of driver 23.22, and may have Wa_18023229625 switched off.

    A driver that was built without its version number reports 1.0.0.
    """
    release = re.match(r"(\d\d)\.(\d+)", driver)
    return (int(release[1]), int(release[2])) < (23, 22) if release else driver == "1.0.0"


def same_device(logged: tuple[str, str], here: tuple[str, str]) -> bool:
    """Whether a log's device and target are these, as an earlier release may have named them.

    That one knew a GPU without its id, gave Xe-LPG the target of Xe-HPG, and gave Xe3 the generic one.
    """
    (device, target), former = here, {_XE_LPG: _XE_HPG, _XE3: "intel_graphics"}
    unnumbered = re.sub(r" \[0x[0-9a-f]{4}\]$", "", device)
    return logged[0] in (device, unnumbered) and logged[1] in (target, former.get(target))
