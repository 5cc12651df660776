"""The pass that replaces each fused group by a call of its kernel."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import ir, relax

from ...choices import Chooser
from ...ir import leaf_types, op_name
from ...kernels.anchor import NAME
from ...target import KEY, family_of
from ..rewriter import with_bodies, with_body
from .composites import rejoined, with_composites
from .gates import with_gates
from .groups import Group, group_nodes
from .nodes import Node, anchor_node, read_nodes
from .wanted import wanted_layouts
from .wiring import Wiring


def _may_write(binding: relax.Binding) -> bool:
    """Whether a binding may change a tensor that exists already."""
    return "inplace" in op_name(binding.value) or relax.analysis.contains_impure_call(binding.value)


@dataclasses.dataclass(frozen=True)
class _Definer:
    """Rewrites the bodies of one module's functions."""

    builder: relax.BlockBuilder
    module: tvm.IRModule
    chooser: Chooser
    fuse: bool
    lifted: Collection[relax.Var]
    planned: bool

    def body(self, body: relax.SeqExpr) -> relax.SeqExpr:
        """No fused read and no packed copy reaches across a binding that may write."""
        runs: list[list[Node]] = [[]]
        wanted, needs = list(relax.analysis.free_vars(body.body)), []
        for node in read_nodes(self.module, (binding for block in body.blocks for binding in block.bindings), wanted):
            runs[-1].append(node)
            if node.workload is None and node.formula is None and _may_write(node.binding):
                runs.append([])
        for run in reversed(runs):
            needs.append(wanted)
            wanted = list(dict.fromkeys([*wanted, *(value for node in run for value in node.inputs)]))
        bindings = [binding for run, kept in zip(runs, needs[::-1], strict=True) for binding in self._run(run, kept)]
        return relax.SeqExpr([relax.BindingBlock(bindings)], body.body)

    def _run(self, nodes: Sequence[Node], outputs: Sequence[relax.Var]) -> list[relax.Binding]:
        groups = group_nodes(nodes, outputs, self.fuse)
        if self.fuse:
            groups = with_gates(with_composites(groups, outputs, self.chooser, self.lifted), outputs, self.chooser)
        nodes = rejoined(nodes, groups)
        wiring = Wiring(self.builder, self.chooser, nodes, self.lifted, self.planned)
        wiring.layouts.wanted = wanted_layouts(nodes, outputs, wiring.choose, self.planned) if self.fuse else {}
        for done, group in enumerate(groups):
            logging.getLogger("topi_intel").info("Defining kernels", extra={"progress": (done, len(groups))})
            last = group.nodes[-1]
            if group.anchor or last.formula:
                wiring.kernel(group)
            elif last.reshapes:
                wiring.layouts.reshape(last.inputs[0], last.var)
            else:
                for value in last.inputs:
                    wiring.layouts.plain(value)
                wiring.emitter.bindings.append(with_bodies(last.binding, self.body))
        for value in outputs:
            wiring.layouts.plain(value)
        return wiring.emitter.bindings


def DefineKernels(
    chooser: Chooser, fuse: bool = True, lifts: bool = False, planned: bool = False
) -> tvm.transform.Pass:
    """Replace what `Legalize` left by calls of unscheduled functions, each with its choice in an annotation.

    `lifts` says that `LiftTransformParams` follows, so that packing weights that are parameters is no part of a run.
    `planned` says that the module becomes a plan, which can keep zeros around a result from one run to the next,
    and launch a kernel only at some sizes.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module = relax.transform.ToNonDataflow()(module)
        builder = relax.BlockBuilder(module)
        for symbol, func in module.functions_items():
            if isinstance(func, relax.Function):
                lifted = set(relax.analysis.computable_at_compile_time(func)) if lifts else set()
                body = _Definer(builder, module, chooser, fuse, lifted, planned).body(func.body)
                builder.update_func(symbol, builder.normalize(with_body(func, body)))
        return relax.transform.DeadCodeElimination()(builder.get())

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.DefineKernels")


@ir.register_op_attr(NAME, "FLegalize")
def _legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """For a pipeline that goes on with TVM's `LegalizeOps`: the anchor as a kernel of its own."""
    target = tvm.target.Target.current(allow_none=True)
    chooser = Chooser(family_of(target if target is not None and KEY in target.keys else KEY))
    results = [relax.Var("result", ty) for ty in leaf_types(call.ty)]
    node = anchor_node(call, results)
    wiring = Wiring(builder, chooser, [node])
    wiring.kernel(Group([node], node))
    wiring.layouts.plain(node.var)
    for binding in wiring.emitter.bindings:
        builder.emit_normalized(binding)
    return results[0] if len(results) == 1 else relax.Tuple(results)
