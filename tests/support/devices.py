"""Devices that are only described."""

from topi_intel.runtime.devices import Device, Limits

LIMITS = Limits(allocation=1 << 30, memory=1 << 32, local_memory=1 << 16, work_group=256, work_items=(256, 256, 256))
SUB_GROUPS = {"extensions": frozenset({"cl_intel_subgroups"}), "sub_group_sizes": (8, 16, 32)}
XMX = SUB_GROUPS["extensions"] | {"cl_intel_subgroup_matrix_multiply_accumulate"}
WIDE_ENGINES = {"extensions": XMX | {"cl_intel_subgroup_2d_block_io"}, "sub_group_sizes": (16, 32)}


def fake(name="Intel(R) Graphics", index=0, platform="Intel(R) OpenCL Graphics", kind="gpu", intel=True, **facts):
    facts = {"driver": "25.18.33578", "limits": LIMITS, **SUB_GROUPS, **facts}
    return Device(index, name, platform, kind=kind, intel=intel, **facts)


def ip(architecture, release):
    return architecture << 22 | release << 14 | 4
