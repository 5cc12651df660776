"""How compile time, memory and latency grow: with the graph (1,000 nodes against 100), and with the batch."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from typing import Any

import engines
import harness
import numpy as np
from cases import Case, make_case

from topi_intel.cli.options import positive
from topi_intel.support.text import table

_BLOCK_NODES = 5


def make_chain(nodes: int, distinct: bool) -> Any:
    """Residual blocks of Conv, LeakyRelu, Conv, Add and Tanh.

    Real networks repeat their layers, and equal layers share a kernel. `distinct` gives each block a width and a
    slope of its own instead, which is the worst case.
    """
    from onnx import TensorProto, helper, numpy_helper

    rng, made, weights, blocks = np.random.default_rng(0), [], [], max(nodes // _BLOCK_NODES, 1)
    for n in range(blocks):
        width, slope = (16 + n % 48, 0.1 + n / 1000) if distinct else (32, 0.1)
        for name, shape in ((f"expand{n}", (width, 16, 3, 3)), (f"project{n}", (16, width, 1, 1))):
            values = rng.standard_normal(shape) * 0.1 / np.sqrt(np.prod(shape[1:]))
            weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        made += [
            helper.make_node("Conv", [f"x{n}", f"expand{n}"], [f"a{n}"], pads=[1, 1, 1, 1]),
            helper.make_node("LeakyRelu", [f"a{n}"], [f"b{n}"], alpha=slope),
            helper.make_node("Conv", [f"b{n}", f"project{n}"], [f"c{n}"]),
            helper.make_node("Add", [f"c{n}", f"x{n}"], [f"d{n}"]),
            helper.make_node("Tanh", [f"d{n}"], [f"x{n + 1}"]),
        ]
    ends = ([helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, 16, 14, 14])] for n in (0, blocks))
    graph = helper.make_graph(made, f"{len(made)} nodes", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def measure(title: str, cases: dict[int, Case], args: argparse.Namespace) -> list[dict[str, Any]]:
    """One row for each size, checked against ONNX Runtime. All are untuned, since logs cover batch 1 only."""
    ours = {c.title: partial(engines.topi_intel, c, device=args.device, untuned=True) for c in cases.values()}
    peers = {c.title: partial(engines.onnxruntime, c, harness.cores()) for c in cases.values()}
    results, references = harness.race(ours, args), harness.race(peers, argparse.Namespace(rounds=0))
    return [
        {"series": title, "size": size, "error": results[case.title].error(references[case.title])}
        | results[case.title].report()
        for size, case in cases.items()
    ]


def as_table(rows: list[dict[str, Any]]) -> str:
    header = [rows[0]["series"], "ready in", "peak", "ms", "ms each", "error", ""]
    cells = [
        [row["size"], f"{row['ready_s']:.1f} s", f"{row['peak_mb']:.0f} MB", f"{row['median_ms']:.2f}"]
        + [f"{row['median_ms'] / row['size']:.3f}", f"{row['error']:.0e}", row["description"]]
        for row in rows
    ]
    return table(header, cells, ">>>>>>")


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet18"], help="for the batch series (default: resnet18)")
    parser.add_argument("--size", type=positive, default=224, help="their height and width (default: 224)")
    parser.add_argument("--batches", type=positive, nargs="*", default=[1, 10], help="default: 1 10")
    parser.add_argument("--nodes", type=positive, nargs="*", default=[100, 1000], help="default: 100 1000")
    parser.add_argument("--distinct", action="store_true", help="let no two blocks of the graph share their kernels")
    args = parser.parse_args()
    series = []
    with tempfile.TemporaryDirectory() as folder:
        if args.nodes:
            chains = {nodes: make_case(make_chain(nodes, args.distinct), folder) for nodes in args.nodes}
            series.append(measure("nodes", chains, args))
        for network in args.networks if args.batches else ():
            batches = {batch: make_case(network, folder, batch, args.size) for batch in args.batches}
            series.append(measure(f"{network} batch", batches, args))
    rows = [row for rows in series for row in rows]
    harness.finish(args, rows, "\n\n".join(map(as_table, series)))


if __name__ == "__main__":
    main()
