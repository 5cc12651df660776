"""Which family an Intel GPU belongs to, from what its driver reports."""

from __future__ import annotations

import re

_GEN9, _XE_LP, _XE_HPG, _XE2 = "intel/gen9", "intel/xe-lp", "intel/xe-hpg", "intel/xe2"

# Gen11 has Gen9's registers and instructions, and Meteor Lake's Xe-LPG has those of Xe-HPG.
# Each row: architecture, its releases, family.
_BY_IP_VERSION = (
    (9, range(256), _GEN9),
    (11, range(256), _GEN9),
    (12, range(11), _XE_LP),
    (12, range(55, 58), _XE_HPG),
    (12, range(70, 75), _XE_HPG),
    (20, range(256), _XE2),
)

# The high byte of the PCI device id names the product line.
_BY_DEVICE_ID = {
    _GEN9: (0x19, 0x31, 0x3E, 0x45, 0x4E, 0x59, 0x5A, 0x87, 0x8A, 0x9B),
    _XE_LP: (0x46, 0x49, 0x4C, 0x9A, 0xA7),
    _XE_HPG: (0x56, 0x7D),
    _XE2: (0x64, 0xE2),
}

_BY_NAME = (
    (r"\barc (pro )?b(\d\d|[57]\d0)\b|\barc (graphics )?1[34]0v\b", _XE2),
    (r"\barc (pro )?a\d|\barc (graphics )?1[34]0t\b|\bflex 1[47]0\b", _XE_HPG),
    (r"\biris xe\b|\buhd graphics p?7\d\d\b|\bgen12", _XE_LP),
    (r"\b(u?hd|iris( plus| pro)?) graphics p?[56]\d\d\b|\bgen(9|11)\b", _GEN9),
)


def gpu_family_name(ip_version: int | None, device_id: int | None, name: str) -> str | None:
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
