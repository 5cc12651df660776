"""Workloads with open sizes, run at drawn ones."""

import dataclasses

import topi_intel
from topi_intel.shapes.symbolic import new_dimension
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.workloads import Attention, Matmul, Norm


def opened(workload, draw):
    """The workload with some of the axes open that may be."""
    named = {name: new_dimension(name) for name in "abcdefgh"}
    a, b, c = (draw.one(named[name], named[name], None) for name in "abc")
    if isinstance(workload, Attention):
        batch, queries, keys = a or workload.query[0], b or workload.query[2], c or workload.key[2]
        fields = {n: (batch, x[1], queries if n == "query" else keys, x[3]) for n, x in workload.inputs.items()}
        for name in {"bias", "mask"} & set(fields):
            whole = batch, workload.query[1], keys, queries
            fields[name] = [1 if own == 1 else size for own, size in zip(workload.inputs[name], whole, strict=True)]
        return dataclasses.replace(workload, **fields, causal=workload.causal and keys - queries)
    if isinstance(workload, Matmul):
        *left, rows, depth = workload.data
        weight = (*workload.weight[:-2], b or depth, c or workload.weight[-1])
        return dataclasses.replace(workload, data=(*left, a or rows, b or depth), weight=weight)
    axes = workload._open["data"] or range(len(workload.data))
    fixed = 1 if getattr(workload, "packed", False) or (isinstance(workload, Norm) and workload.groups > 1) else None
    chosen = {axis: draw.one(own, own, None) for axis, own in zip(axes, named.values(), strict=False) if axis != fixed}
    return dataclasses.replace(workload, data=[chosen.get(axis) or size for axis, size in enumerate(workload.data)])


def at_drawn_sizes(workload, draw):
    """Fixed forms of an open workload, without end."""
    most = {1: 90, 2: 40}.get(len(workload.symbols), 18)
    while True:
        sizes = {each: draw.one(1, 16, *draw.between(1, most, 3)) for each in workload.symbols}
        try:
            fixed = workload.with_sizes(sizes.get)
        except topi_intel.Error:  # The kernel is larger than the image.
            continue
        yield fixed


KINDS = [cpu_family(8), FAMILIES["intel/xe-lp"], cpu_family(16), FAMILIES["intel/portable"], FAMILIES["intel/xe2"]]
