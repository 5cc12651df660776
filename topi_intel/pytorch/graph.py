"""A graph from Dynamo, cut into a pure function for the compiler and the views that PyTorch makes of its results."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ..errors import Error
from ..support.cache import key_of
from .decompositions import DECOMPOSITIONS
from .program import Program, describe, graph_text, is_plain
from .weights import digests

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bool, *_INTEGERS)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _storage(node: Any) -> int | None:
    """Tells the memory of a node's result, or of the first in a tuple."""
    first = next(iter(pytree.tree_leaves(_example(node))), None) if isinstance(node, fx.Node) else None
    return first.untyped_storage()._cdata if isinstance(first, torch.Tensor) and first.layout == torch.strided else None


def _is_weight(node: fx.Node) -> bool:
    """Dynamo marks the parameters and buffers of modules."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or isinstance(_example(node), torch.nn.Parameter)


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


class Graph:
    """Arguments are known by their positions."""

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = list(module.graph.find_nodes(op="placeholder"))
        examples = [_example(node) for node in nodes]
        tensors = [n for n, each in enumerate(examples) if isinstance(each, torch.Tensor)]
        self.changed = [n for n in tensors if examples[n]._version]
        """The tensors that it changes in place."""
        self.weights = [n for n in tensors if _is_weight(nodes[n]) and n not in self.changed]
        self.floats = [n for n in tensors if getattr(nodes[n].meta.get("grapharg"), "pass_arg_as_tensor", False)]
        """Python's, which Dynamo passes as tensors and takes out again."""
        self._tensors = [n for n in tensors if n not in self.floats]
        self._open = {n: [a for a, size in enumerate(examples[n].shape) if _is_symbolic(size)] for n in self._tensors}
        axes = {str(examples[n].shape[a]): (n, a) for n in self._open if n not in self.weights for a in self._open[n]}
        numbers = [n for n, each in enumerate(examples) if n not in tensors and nodes[n].users]
        self._sizes = {n: axes[str(examples[n])] for n in numbers if str(examples[n]) in axes}
        """The integers that are sizes of tensors, each with the tensor and the axis."""
        self._numbers = [n for n in numbers if n not in self._sizes]
        self._types = [describe(each) for each in examples]
        self._pure, self._views, self._kinds = _cut(module, nodes)
        self._text = graph_text(self._pure)
        results = pytree.tree_leaves([_example(node) for node in module.graph.output_node().all_input_nodes])
        self._needs_gradients = any(
            getattr(each, "requires_grad", False) for each in (*results, *(examples[n] for n in self.changed))
        )
        self._reads_strides = any("as_strided" in str(node.target) for node in module.graph.nodes)

    @property
    def is_open(self) -> bool:
        return any(self._open.values()) or bool(self._numbers or self.floats)

    @property
    def only_makes_views(self) -> bool:
        return not (self._kinds or self.changed)

    def check(self, args: Sequence[Any]) -> None:
        """Raise for what a compiled model would not do as PyTorch does. Dynamo's guards keep these facts true."""
        if self._needs_gradients:
            raise Error("it needs gradients, and only inference is compiled; call it under torch.no_grad()")
        if torch.is_autocast_enabled("cpu"):
            raise Error('it runs under autocast; leave that out, and give options={"precision": "bfloat16"}')
        for tensor in (args[n] for n in self._tensors):
            if not is_plain(tensor):
                raise Error(f"it takes a {type(tensor).__name__} on {tensor.device}, not a dense tensor on the CPU")
            if tensor.dtype not in _DTYPES:
                raise Error(f"it takes a tensor of {tensor.dtype}, which kernels do not compute in")
            if self._reads_strides and (tensor.storage_offset() or not tensor.is_contiguous()):
                raise Error("it uses as_strided, and takes a tensor that is not contiguous")

    def changes_shared_memory(self, args: Sequence[Any]) -> bool:
        """Whether a change in place may show in another argument too, which a pure function would miss."""
        if not self.changed:
            return False
        owners = collections.Counter(args[n].untyped_storage()._cdata for n in self._tensors)
        return any(owners[args[n].untyped_storage()._cdata] > 1 for n in self.changed)

    def fixed_values(self, args: Sequence[Any], constants: Collection[int], fixed: bool) -> tuple[Any, ...]:
        """What a model is compiled for besides its weights: the constant floats and, if `fixed`, all sizes."""
        sizes = [*(args[n].shape for n in self._tensors), *(args[n] for n in self._numbers)] if fixed else []
        return (*(args[n].item() for n in self.floats if n in constants), *sizes)

    def inputs(self, constants: Collection[int], fixed: bool) -> list[int]:
        """The arguments that a model is run on."""
        return [n for n in (*self._tensors, *self.floats, *([] if fixed else self._numbers)) if n not in constants]

    def program(self, args: Sequence[Any], constants: Collection[int], fixed: bool) -> Program:
        """It returns the results, then the changed tensors' new values."""
        inputs, weights = self.inputs(constants, fixed), [n for n in self.weights if n in constants]

        def export() -> torch.export.ExportedProgram:
            auto = torch.export.Dim.AUTO
            axes = [auto if n in self._numbers else dict.fromkeys(self._open.get(n, ()), auto) for n in inputs]
            with torch.inference_mode(False), torch.no_grad():
                examples = tuple(args[n].detach().clone() if n in self._open else args[n] for n in inputs)
                function = _Function(self, args, inputs, weights)
                return torch.export.export(function.eval(), examples, dynamic_shapes=None if fixed else (tuple(axes),))

        values = self.fixed_values(args, constants, fixed)
        facts = self._types, self.changed, inputs, values, digests([args[n] for n in weights])
        return Program(self._text and key_of(self._text, repr(facts)), export, draws=False)

    def finish(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Any:
        """The graph's results and effects, from a model's outputs."""
        for n, value in zip(self.changed, outputs[len(self._kinds) :], strict=True):
            args[n].detach().copy_(value)
        results = (each if is_tensor else each.item() for each, is_tensor in zip(outputs, self._kinds, strict=False))
        return self._views.forward(args, *results)


class _Function(torch.nn.Module):
    """A graph with its weights as buffers, which export makes constants of."""

    def __init__(self, graph: Graph, args: Sequence[Any], inputs: Sequence[int], weights: Collection[int]) -> None:
        super().__init__()
        self.pure, self.given, self.weights = graph._pure, inputs, weights
        self.sizes, self.changed = graph._sizes, graph.changed
        self.rest = [None if n in inputs or n in weights else each for n, each in enumerate(args)]
        for n in weights:
            self.register_buffer(f"weight{n}", args[n].detach().clone())
        for n in graph.floats:
            self.rest[n] = _Float(args[n].item())

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        given = dict(zip(self.given, inputs, strict=True)) | {n: getattr(self, f"weight{n}") for n in self.weights}
        given |= {n: given[tensor].shape[axis] for n, (tensor, axis) in self.sizes.items()}
        given |= {n: given[n].clone() for n in self.changed}
        results = self.pure(*(given.get(n, other) for n, other in enumerate(self.rest)))
        return (*results, *(given[n] for n in self.changed))


class _Float(float):
    def item(self) -> float:
        return float(self)


def _cut(module: fx.GraphModule, arguments: Sequence[fx.Node]) -> tuple[fx.GraphModule, fx.GraphModule, list[bool]]:
    """The graph up to its results' memory; the rest, of `(args, *results)`; and whether each result is a tensor.

    A result that shares memory with an argument or another result must go on doing so, for later changes in place.
    """
    output, views = module.graph.output_node(), fx.Graph()
    shared = collections.Counter(map(_storage, {*arguments, *output.all_input_nodes}))
    args, roots, made = views.placeholder("args"), list[fx.Node](), dict[fx.Node, fx.Node]()

    def rebuilt(node: fx.Node) -> fx.Node:
        if node in made:
            return made[node]
        memory, base = _storage(node), next(iter(node.args), None)
        if node.op == "placeholder":
            made[node] = views.call_method("__getitem__", (args, arguments.index(node)))
        elif memory is not None and shared[memory] > 1 and _storage(base) == memory:
            in_place = _example(node) is _example(base)
            made[node] = rebuilt(base) if in_place else views.node_copy(node, rebuilt)
        else:
            with views.inserting_after(made[roots[-1]] if roots else args):
                made[node] = views.placeholder(f"result{len(roots)}")
            roots.append(node)
        return made[node]

    results = fx.map_arg(output.args[0], rebuilt)
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)[-1:]:
        views.node_copy(node, rebuilt)
    views.output(results)
    pure, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    pure.graph_copy(module.graph, copies)
    pure.output(tuple(copies[node] for node in roots))
    for node in pure.nodes:  # The examples hold on to Dynamo's trace.
        node.meta = {}
        if node.op == "call_function":
            node.target = DECOMPOSITIONS.get(node.target, node.target)
    kinds = [isinstance(_example(node), torch.Tensor) for node in roots]
    return fx.GraphModule(module, pure), fx.GraphModule({}, views), kinds
