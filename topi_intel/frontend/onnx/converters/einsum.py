"""Einsum as sums and matrix products, which have templates and add up in float32."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax
from tvm.relax import op

from ....errors import Error
from ..table import Node, converter, value_shape

Label = str | int
"""A letter, or for an axis of the ellipsis, its position counted from the end."""


class _Term(NamedTuple):
    value: relax.Expr
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, value_shape(self.value), strict=True))


def _labels(text: str, rank: int) -> list[Label]:
    before, dots, after = text.partition("...")
    spare = rank - len(before + after)
    if not re.fullmatch("[A-Za-z]*", before + after) or spare < 0 or (spare and not dots):
        raise Error(f"the term {text!r} of its equation does not fit a tensor of rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _read(node: Node, index: int, labels: list[Label], sizes: dict[Label, int]) -> _Term:
    """An input without the axes that only broadcast, and with its diagonal where a label is repeated."""
    pairs = list(zip(labels, node.shape(index), strict=True))
    if any(size not in (1, sizes[label]) for label, size in pairs):
        raise Error(f"its input {index} of shape {node.shape(index)} does not fit the others")
    own = [label for label, size in pairs if size == sizes[label]]
    value, distinct = node.emit(op.reshape(node.tensor(index), [sizes[x] for x in own])), list(dict.fromkeys(own))
    if distinct != own:
        positions = list(map(distinct.index, own))
        value = node.compute(
            [sizes[x] for x in distinct], lambda at, x: x(*(at[position] for position in positions)), value
        )
    return _Term(value, distinct)


def _summed(node: Node, term: _Term, needed: Sequence[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(node.emit(op.sum(term.value, axes)), [x for x in term.labels if x in needed]) if axes else term


def _arranged(term: _Term, groups: Sequence[Sequence[Label]]) -> relax.Expr:
    """With one axis for each group of labels."""
    order = [term.labels.index(label) for group in groups for label in group]
    value = term.value if order == sorted(order) else op.permute_dims(term.value, order)
    return op.reshape(value, [math.prod(term.sizes[label] for label in group) for group in groups])


def _product(node: Node, first: _Term, second: _Term, needed: Sequence[Label]) -> _Term:
    first, second = _summed(node, first, [*needed, *second.labels]), _summed(node, second, [*needed, *first.labels])
    batch = [[label] for label in first.labels if label in second.labels and label in needed]
    inner = [label for label in first.labels if label not in needed]
    rows, columns = ([x for x in a.labels if x not in b.labels] for a, b in ((first, second), (second, first)))
    operands = _arranged(first, [*batch, rows, inner]), _arranged(second, [*batch, inner, columns])
    labels, sizes = [*(label for (label,) in batch), *rows, *columns], first.sizes | second.sizes
    result = op.matmul(*operands) if inner else op.multiply(*operands)
    return _Term(node.emit(op.reshape(result, [sizes[label] for label in labels])), labels)


@converter("Einsum", fold=True)
def _einsum(node: Node) -> relax.Expr:
    given, arrow, result = "".join(node.get("equation").split()).partition("->")
    if len(texts := given.split(",")) != len(node.inputs):
        raise Error(f"its equation has {len(texts)} terms, for {len(node.inputs)} inputs")
    inputs = [_labels(text, len(node.shape(index))) for index, text in enumerate(texts)]
    sizes: dict[Label, int] = {}
    for index, labels in enumerate(inputs):
        sizes |= {x: size for x, size in zip(labels, node.shape(index), strict=True) if sizes.get(x, 1) == 1}
    if not arrow:
        result = "..." + "".join(sorted(x for x in sizes if isinstance(x, str) and given.count(x) == 1))
    spare = sum(isinstance(label, int) for label in sizes) if "..." in result else 0
    wanted = _labels(result, len(result.replace("...", "")) + spare)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(sizes):
        raise Error(f"the result {result!r} of its equation repeats a letter, or has one that no input has")
    total, *rest = (_read(node, index, labels, sizes) for index, labels in enumerate(inputs))
    while rest:
        term, *rest = rest
        total = _product(node, total, term, [*wanted, *(label for later in rest for label in later.labels)])
    return _arranged(_summed(node, total, wanted), [[label] for label in wanted])
