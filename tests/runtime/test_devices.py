import ctypes
import dataclasses
import os
import subprocess
import sys
import types

import pytest

from tests.support.devices import LIMITS, WIDE_ENGINES, XMX, fake, ip
from topi_intel import Error
from topi_intel.runtime import find_device, opencl
from topi_intel.runtime.devices import choose

NARROW_ENGINES = {"extensions": XMX}


@pytest.mark.parametrize(
    "facts, family",
    [
        ({"ip_version": ip(9, 1)}, "intel/gen9"),
        ({"ip_version": ip(11, 0)}, "intel/gen9"),
        ({"ip_version": ip(12, 0)}, "intel/xe-lp"),
        ({"ip_version": ip(12, 10)}, "intel/xe-lp"),
        ({"ip_version": ip(12, 55), **NARROW_ENGINES}, "intel/xe-hpg"),
        ({"ip_version": ip(12, 74), **NARROW_ENGINES}, "intel/xe-hpg"),
        ({"device_id": 0x7D51, **NARROW_ENGINES}, "intel/xe-hpg"),
        ({"device_id": 0x4F80, **NARROW_ENGINES}, "intel/xe-hpg"),
        ({"device_id": 0x4F87}, "intel/xe-lpg"),
        ({"ip_version": ip(12, 70)}, "intel/xe-lpg"),
        ({"ip_version": ip(30, 0), **WIDE_ENGINES}, "intel/xe3"),
        ({"name": "Intel(R) Arc(TM) B390 GPU", **WIDE_ENGINES}, "intel/xe3"),
        ({"ip_version": ip(12, 60), **WIDE_ENGINES}, "intel/xe2"),
        ({"ip_version": ip(35, 10), **WIDE_ENGINES}, "intel_graphics"),
        ({"kind": "cpu", "intel": False}, "intel/portable"),
        ({"intel": False}, "intel/portable"),
        ({"ip_version": ip(12, 71)}, "intel/xe-lpg"),
        ({"ip_version": ip(12, 60)}, "intel_graphics"),
        ({"ip_version": ip(20, 4), "name": "Intel(R) Iris(R) Xe Graphics"}, "intel/xe2"),
        ({"ip_version": ip(40, 0), "name": "Intel(R) Arc(TM) A770 Graphics"}, "intel_graphics"),
        ({"ip_version": 12 << 16, "device_id": 0x9A49}, "intel/xe-lp"),
        ({"device_id": 0x3E92}, "intel/gen9"),
        ({"device_id": 0xE20B}, "intel/xe2"),
        ({"name": "Intel(R) Graphics [0x56a0]", **NARROW_ENGINES}, "intel/xe-hpg"),
        ({"name": "Intel(R) UHD Graphics 630"}, "intel/gen9"),
        ({"name": "Intel(R) Iris(R) Plus Graphics 655"}, "intel/gen9"),
        ({"name": "Intel(R) Gen9 HD Graphics NEO"}, "intel/gen9"),
        ({"name": "Intel(R) UHD Graphics 770"}, "intel/xe-lp"),
        ({"name": "Intel(R) Iris(R) Xe Graphics"}, "intel/xe-lp"),
        ({"name": "Intel(R) Arc(TM) A380 Graphics", **NARROW_ENGINES}, "intel/xe-hpg"),
        ({"name": "Intel(R) Arc(TM) B580 Graphics"}, "intel/xe2"),
        ({"name": "Intel(R) Arc(TM) 140V GPU (16GB)"}, "intel/xe2"),
        ({"name": "Intel(R) HD Graphics 5500"}, "intel_graphics"),
        ({}, "intel_graphics"),
        ({"ip_version": ip(12, 0), "extensions": frozenset()}, "intel/portable"),
        ({"ip_version": ip(12, 0), "sub_group_sizes": (8, 32)}, "intel/portable"),
    ],
)
def test_family_of_a_gpu(facts, family):
    assert fake(**facts).family.name == family


@pytest.mark.parametrize("floats, table, suffix", [(8, "cpu-avx2", "AVX2"), (16, "cpu-avx512", "AVX-512")])
def test_processors_of_one_name_are_told_apart(floats, table, suffix):
    device = fake("Some Processor", kind="cpu", vector_floats=floats)
    assert (device.family.name, device.family.table) == ("intel/cpu", table)
    assert device.identity == f"Some Processor ({suffix})"
    assert "not a GPU" in device.label


def test_gpus_of_one_name_are_told_apart():
    assert fake().identity == fake().label == "Intel(R) Graphics"
    assert fake(device_id=0x7D55).identity == "Intel(R) Graphics [0x7d55]"
    assert fake("Intel(R) Graphics [0x56a0]", device_id=0x56A0).identity == "Intel(R) Graphics [0x56a0]"


def test_threads_are_the_devices_own():
    assert fake(ip_version=ip(12, 55), compute_units=512, threads_per_unit=8, **NARROW_ENGINES).family.threads == 4096
    assert fake(ip_version=ip(9, 1), compute_units=48).family.threads == 48 * 7


def test_a_driver_without_the_extension_gets_no_emulated_engines():
    assert fake(ip_version=ip(20, 1), **WIDE_ENGINES).family.features == {"matrix_engines", "block_2d"}
    assert fake(ip_version=ip(20, 1)).family.features == set()


@pytest.mark.parametrize(
    "facts, driver, safe",
    [
        ({"device_id": 0x56A0, "ip_version": 12 << 16}, "22.43.24595", False),
        ({"ip_version": ip(12, 56)}, "23.17.26241.33", False),
        ({"name": "Intel(R) Arc(TM) A770 Graphics"}, "1.0.0", False),
        ({"ip_version": ip(12, 55)}, "23.22.26516.18", True),
        ({"ip_version": ip(12, 55)}, "32.0.101.6078", True),
        ({"ip_version": ip(12, 74)}, "22.43.24595", True),
    ],
)
def test_dg2_keeps_off_its_engines_under_a_driver_without_the_workaround(facts, driver, safe):
    device = fake(driver=driver, **facts, **NARROW_ENGINES)
    assert ("matrix_engines" in device.family.features) == safe == (device.dpas_hazard is None)


def test_a_query_has_room_for_any_answer(monkeypatch):
    sizes = (ctypes.c_size_t * 4096)(*range(1, 4097))

    def get_info(_device, _parameter, room, values, size):
        if values is None:
            size._obj.value = ctypes.sizeof(sizes)
        elif room.value < ctypes.sizeof(sizes):
            return -30
        else:
            values[:] = sizes
        return 0

    monkeypatch.setattr(opencl, "loader", lambda: types.SimpleNamespace(clGetDeviceInfo=get_info))
    assert opencl.query(types.SimpleNamespace(int_ptr=0), 0x4108, ctypes.c_size_t) == tuple(sizes)


def test_family_is_lowered_to_the_device_and_never_raised():
    small = fake(limits=dataclasses.replace(LIMITS, local_memory=8192, work_group=64)).family
    large = fake(limits=dataclasses.replace(LIMITS, local_memory=1 << 20, work_group=1024)).family
    assert (small.local_memory, small.work_group, large.local_memory, large.work_group) == (8192, 64, 65536, 256)


MACHINE = [
    fake("pthread-Intel(R) Xeon", 0, "Portable Computing Language", "cpu", False, platform_vendor="The pocl project"),
    fake("Another Vendor 4090", 1, "Other", intel=False, extensions=frozenset()),
    fake("Intel(R) Xeon", 2, "Intel(R) OpenCL", "cpu"),
    fake("Intel(R) Arc(TM) A770 Graphics", 3),
]


def test_default_is_an_intel_gpu_then_the_cpu_runtime_then_any():
    assert [choose(MACHINE[:count], None).index for count in (4, 3, 2, 1)] == [3, 2, 1, 0]


@pytest.mark.parametrize(
    "wanted, index", [(0, 0), ("1", 1), ("ARC", 3), ("770", 3), ("xeon", 2), ("portable", 0), ("PoCL", 0), ("cpu", 2)]
)
def test_choice_by_index_or_name(wanted, index):
    assert choose(MACHINE, wanted).index == index


@pytest.mark.parametrize("wanted", [4, -1, "7", "radeon", ".*"])
def test_no_match_lists_the_devices(wanted):
    with pytest.raises(Error, match="no OpenCL device matches .* 3: Intel.* A770"):
        choose(MACHINE, wanted)


@pytest.mark.parametrize("wanted", [True, 1.0, [0]])
def test_choice_of_a_wrong_type(wanted):
    with pytest.raises(Error, match="index or part of a name"):
        choose(MACHINE, wanted)


def test_no_device_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(opencl, "cpu_runtime", lambda: None)
    with pytest.raises(Error, match=r"no OpenCL device.*intel-opencl-icd.*\[cpu\]"):
        choose([], None)


def test_real_device_answers_intel_queries(intel_device):
    assert 16 in intel_device.sub_group_sizes
    assert intel_device.family.sub_groups
    assert find_device(intel_device.index) == intel_device


def test_cpu_extra_needs_no_variable_and_hides_no_driver(intel_device, pocl):
    script = "from topi_intel.runtime import list_devices; print(*(d.platform for d in list_devices()), sep='\\n')"
    environment = {name: value for name, value in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert {intel_device.platform, pocl.platform} <= set(result.stdout.splitlines())
