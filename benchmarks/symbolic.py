"""Modules of `relax.frontend.nn` with a symbolic batch or length, beside the same modules compiled for one size."""

from __future__ import annotations

import argparse
import math
from functools import partial
from typing import Any

import engines
import harness
import numpy as np
from tvm.relax.frontend import nn

import topi_intel
from topi_intel.support.text import table

_WIDTH, _HEADS = 384, 6


class Convolutions(nn.Module):
    """A small classifier."""

    def __init__(self) -> None:
        steps = (3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)
        self.layers = nn.ModuleList([nn.Conv2D(a, b, 3, stride=stride, padding=1) for a, b, stride in steps])
        self.classes = nn.Linear(128, 10)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        for layer in self.layers:
            x = nn.relu(layer(x))
        return self.classes(nn.sum(x, axis=[2, 3]))


class Block(nn.Module):
    """One layer of a decoder."""

    def __init__(self) -> None:
        self.first, self.second = nn.LayerNorm(_WIDTH), nn.RMSNorm(_WIDTH, -1, bias=False)
        self.qkv, self.merge = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        heads = nn.reshape(self.qkv(self.first(x)), (*x.shape[:2], 3 * _HEADS, _WIDTH // _HEADS))
        attended = nn.scaled_dot_product_attention(*nn.split(heads, 3, axis=2), is_causal=True)
        x = x + self.merge(nn.reshape(attended, x.shape))
        return x + self.down(nn.silu(self.up(self.second(x))))


def engine(module: type[nn.Module], declared: tuple[Any, ...], shape: tuple[int, ...], device: Any) -> harness.Engine:
    exported, names = module().export_tvm({"forward": {"x": nn.spec.Tensor(declared, "float32")}})
    rng, shapes = np.random.default_rng(0), [tuple(map(int, weight.shape)) for _, weight in names]
    weights = [rng.standard_normal(each, np.float32) / math.prod(each[1:]) ** 0.5 for each in shapes]
    sizes = {"x": [None if isinstance(extent, str) else extent for extent in declared]}
    model = topi_intel.compile(exported, params=weights, input_shapes=sizes, device=device, untuned=True)
    return harness.Engine(partial(model.run, [rng.standard_normal(shape, np.float32)]), engines.describe(model))


def measure(module: type[nn.Module], declared: tuple[Any, ...], size: int, args: argparse.Namespace) -> dict[str, Any]:
    shape = tuple(size if isinstance(extent, str) else extent for extent in declared)
    given = {"fixed": shape, "symbolic": declared}
    fixed, symbolic = harness.race(
        {n: partial(engine, module, s, shape, args.device) for n, s in given.items()}, args
    ).values()
    report = {"fixed": fixed.report(), "symbolic": symbolic.report(), "error": symbolic.error(fixed)}
    return report | {"case": f"{module.__name__} {declared} at {size}", "ratio": symbolic.seconds / fixed.seconds}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 4], help="default: 1 4")
    parser.add_argument("--length", type=int, nargs="*", default=[37, 256], help="default: 37 256")
    args = parser.parse_args()
    reports = [measure(Convolutions, ("batch", 3, 128, 128), batch, args) for batch in args.batch]
    reports += [measure(Block, (1, "length", _WIDTH), length, args) for length in args.length]
    rows = [
        [each["case"], *(f"{each[name]['median_ms']:.2f}" for name in ("fixed", "symbolic")), f"{each['ratio']:.2f}"]
        for each in reports
    ]
    text = table(["", "fixed, ms", "symbolic, ms", "ratio"], rows, "<>>>")
    harness.finish(args, reports, f"{text}\n\non {topi_intel.runtime.find_device(args.device).label}")


if __name__ == "__main__":
    main()
