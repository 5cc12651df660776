"""On the CPU, loops without a branch are left for the driver to unroll."""

import topi_intel
from topi_intel.workloads import Conv2d

CONV = Conv2d(data=(1, 64, 14, 14), weight=(64, 64, 1, 1))


def product(target):
    return max(topi_intel.compile(CONV, target=target).kernels, key=lambda kernel: kernel.flops).source


def test_the_cpu_gets_its_multiply_adds_as_a_loop_and_a_gpu_gets_them_written_out():
    def multiply_adds(source):
        return sum("sums" in line and "* weights" in line for line in source.splitlines())

    assert multiply_adds(product("intel/cpu")) == 1
    assert multiply_adds(product("intel/gen9")) >= 64
