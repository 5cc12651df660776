"""Seeded draws of workloads, for each template ones that it takes."""

import numpy as np

import topi_intel
from topi_intel import templates
from topi_intel.workloads import Conv2d, Conv2dTranspose, Dense, Elementwise, GlobalPool, Matmul, Pool2d, Softmax

CHANNELS = (5, 8, 16, 17, 24, 32, 40, 48, 64)


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high, count=None):
        values = self.rng.integers(low, high + 1, count)
        return int(values) if count is None else tuple(map(int, values))

    def image(self, channels):
        return (self.one(1, 1, 2), channels, self.between(1, 12), self.between(1, 19))

    def window(self):
        padding = self.one(0, 1, self.between(0, 3, 4))
        return dict(
            stride=self.one(1, 2, self.between(1, 3, 2)),
            dilation=self.one(1, 1, self.between(1, 3, 2)),
            padding=padding,
        )

    def kernel(self):
        return self.one((1, 1), (3, 3), self.between(1, 5, 2))

    def groups(self, narrow):
        """Groups, and one group's inputs and outputs."""
        if narrow:
            return self.one((self.one(*CHANNELS), 1, self.one(1, 1, 2)), (self.between(2, 5), *self.between(1, 9, 2)))
        wide = (self.between(2, 3), self.one(3, 16, 20), self.one(16, 32))
        return self.one(wide, *[(1, self.one(*CHANNELS), self.one(1, *CHANNELS))] * 2)

    def conv(self, narrow=False):
        groups, inputs, outputs = self.groups(narrow)
        weight = (groups * outputs, inputs, *self.kernel())
        return Conv2d(self.image(groups * inputs), weight, groups=groups, **self.window())

    def transposed(self, narrow=False):
        groups, inputs, outputs = self.groups(narrow)
        weight, extra = (groups * inputs, outputs, *self.kernel()), self.between(0, 1, 2)
        return Conv2dTranspose(
            self.image(groups * inputs), weight, groups=groups, output_padding=extra, **self.window()
        )

    def first(self):
        inputs = self.between(1, 4)
        return Conv2d(self.image(inputs), (self.one(*CHANNELS), inputs, *self.between(1, 7, 2)), **self.window())

    def winograd(self):
        inputs = self.one(16, 24, 64)
        return Conv2d(self.image(inputs), (self.one(16, 35, 48), inputs, 3, 3), padding=self.window()["padding"])

    def dense(self):
        inputs = self.one(1, 7, 16, 50, 128)
        return Dense((self.one(1, 3, 20), inputs), (self.one(1, 10, 32, 70), inputs))

    def matmul(self):
        dense, (left, right) = self.dense(), self.one(((), ()), ((2,), (2,)), ((2, 1), (3,)), ((), (2,)))
        return Matmul((*left, *dense.data), (*right, *dense.weight[::-1]))

    def pool(self):
        kernel, window = self.between(1, 4, 2), self.window()
        window["padding"] = tuple(self.between(0, taps - 1) for taps in kernel * 2)
        flags = dict(ceil_mode=self.one(False, True), count_include_pad=self.one(False, True))
        return Pool2d(self.image(self.one(3, *CHANNELS)), kernel, self.one("max", "avg"), **flags, **window)

    def tensor(self):
        """A shape, and whether it is packed."""
        plain = tuple(self.one(1, 3, 16, 37) for _ in range(self.between(1, 3)))
        return self.one((self.image(self.one(*CHANNELS)), True), (plain, False))

    def softmax(self):
        shape, packed = self.tensor()
        return Softmax(shape, self.between(0, len(shape) - 1), packed)


DRAWS = {
    "conv2d_first": Draw.first,
    "conv2d_rows": Draw.conv,
    "conv2d_pixels": Draw.conv,
    "conv2d_winograd": Draw.winograd,
    "conv2d_phases": Draw.transposed,
    "conv2d_lanewise": lambda draw: draw.one(draw.conv, draw.conv, draw.transposed)(narrow=True),
    "dense": Draw.dense,
    "matmul": Draw.matmul,
    "pool2d": Draw.pool,
    "global_pool": lambda draw: GlobalPool(draw.image(draw.one(*CHANNELS)), draw.one("avg", "max", "sum")),
    "softmax": Draw.softmax,
    "elementwise": lambda draw: Elementwise(*draw.tensor()),
}


def draw_workload(name, draw):
    """A workload that the template takes."""
    while True:
        try:
            workload = DRAWS[name](draw)
        except topi_intel.Error:  # The kernel is larger than the image.
            continue
        if templates.TEMPLATES[name].declines(workload) is None:
            return workload
